# The library, and the structs of include/heedful/heedful.h.

const MAX_RANK = 5
const RUN, MEASURE = Int32(0), Int32(1)
const Axes = NTuple{MAX_RANK,Int64}

Base.@kwdef struct Tensor
    data::UInt = 0
    dtype::Int32 = 0
    rank::Int32 = 0
    device_type::Int32 = 0
    device_index::Int32 = 0
    sizes::Axes = (0, 0, 0, 0, 0)
    strides::Axes = (0, 0, 0, 0, 0)
end

struct Optional{T}
    given::Int64
    value::T
end
Base.convert(::Type{Optional{T}}, ::Nothing) where {T} = Optional{T}(0, 0)
Base.convert(::Type{Optional{T}}, value::Real) where {T} = Optional{T}(1, value)

mutable struct Problem
    struct_size::Csize_t
    q::Tensor
    k::Tensor
    v::Tensor
    scale::Optional{Float64}
    softcap::Optional{Float64}
    bias::Tensor
    alibi::Tensor
    sinks::Tensor
    causal::Int32
    deterministic::Int32
    window_left::Optional{Int64}
    window_right::Optional{Int64}
    diagonal::Optional{Int64}
    diagonals::Tensor
    mask::Tensor
    mask_block_rows::Optional{Int64}
    mask_block_keys::Optional{Int64}
    q_lengths::Tensor
    kv_lengths::Tensor
    kv_starts::Tensor
    q_segments::Tensor
    kv_segments::Tensor
    q_offsets::Tensor
    kv_offsets::Tensor
    max_q_len::Optional{Int64}
    max_kv_len::Optional{Int64}
    page_table::Tensor
    dropout::Float64
    seed::Optional{Int64}
    seeds::Tensor
    dropout_origin::NTuple{4,Int64}
    dropout_origins::Tensor
    dropout_steps::NTuple{3,Optional{Int64}}
    backend::Int32
    disabled_backends::UInt32
    allow_tf32::Int32
    reserved::Int32
    Problem() = cleared(new())
end

mutable struct Results
    struct_size::Csize_t
    out::Tensor
    lse::Tensor
    lse_residual::Tensor
    backend::Int32
    for_backward::Int32
    Results() = cleared(new())
end

mutable struct Gradients
    struct_size::Csize_t
    d_out::Tensor
    d_lse::Tensor
    d_q::Tensor
    d_k::Tensor
    d_v::Tensor
    d_bias::Tensor
    d_sinks::Tensor
    Gradients() = cleared(new())
end

mutable struct Parts
    struct_size::Csize_t
    count::Int64
    outs::Ptr{Tensor}
    lses::Ptr{Tensor}
    d_outs::Ptr{Tensor}
    d_lses::Ptr{Tensor}
    Parts() = cleared(new())
end

mutable struct Context
    struct_size::Csize_t
    action::Int32
    threads::Int32
    workspace::UInt
    workspace_bytes::Csize_t
    stream::UInt
    parallel_for::UInt
    executor::UInt
    Context() = cleared(new())
end

"Zero is the default of every field but the size."
function cleared(x)
    GC.@preserve x @ccall memset(pointer_from_objref(x)::Ptr{Cvoid}, 0::Cint, sizeof(x)::Csize_t)::Ptr{Cvoid}
    x.struct_size = sizeof(x)
    return x
end

const LIBRARY = Ref(C_NULL)

function open_library()
    in_checkout = normpath(@__DIR__, "..", "..", "build", "libheedful.so")
    path = get(ENV, "HEEDFUL_LIBRARY", "")
    isempty(path) && (path = isfile(in_checkout) ? in_checkout : "libheedful.so.0")
    try
        return Libdl.dlopen(path)
    catch cause
        error("Heedful could not load $path. Run `make build` in its checkout, or set HEEDFUL_LIBRARY to the ",
              "path of libheedful.so. ", sprint(showerror, cause))
    end
end

function entry(name::Symbol)
    LIBRARY[] == C_NULL && (LIBRARY[] = open_library())
    return Libdl.dlsym(LIBRARY[], name)
end

function check(status::Int32)
    status == 0 && return nothing
    message = unsafe_string(ccall(entry(:heedful_last_error), Cstring, ()))
    status == 4 && throw(OutOfMemoryError())
    status > 2 && error(message)
    throw(ArgumentError("$message (axes are listed in C's order, the reverse of Julia's, and indices start at 0)"))
end

function backend_number(name)
    number = Ref{Int32}(0)
    check(ccall(entry(:heedful_backend_from_name), Int32, (Cstring, Ref{Int32}), string(name), number))
    return number[]
end

call_with(f, a, b, c) = ccall(f, Int32, (Ptr{Cvoid}, Ptr{Cvoid}, Ptr{Cvoid}), a, b, c)
call_with(f, a, b, c, d) = ccall(f, Int32, (Ptr{Cvoid}, Ptr{Cvoid}, Ptr{Cvoid}, Ptr{Cvoid}), a, b, c, d)

"Runs a pass on the device of `like`: once to measure its workspace, and once to do the work."
function perform(name::Symbol, like::DenseArray, structs...)
    context = Context()
    context.stream = stream_of(like)
    run() = GC.@preserve structs context begin
        check(call_with(entry(name), map(pointer_from_objref, (structs..., context))...))
    end
    context.action = MEASURE
    run()
    workspace = similar(like, UInt8, context.workspace_bytes)
    context.action = RUN
    GC.@preserve workspace begin
        context.workspace = address_of(pointer(workspace))
        run()
    end
    release(workspace)
    return nothing
end
