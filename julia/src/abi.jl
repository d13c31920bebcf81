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

"A row of the table of options: heedful_field of include/heedful/options.h."
struct Row
    name::Cstring
    keyword::Cstring
    axes::Cstring
    kind::Int32
    has_gradient::Int32
    offset::Csize_t
    size::Csize_t
end

struct Field
    name::Symbol
    keyword::Symbol
    own_axes::Int  # all but the batch's
    rows::Vector{Vector{Symbol}}  # for each axis of queries or keys, :T or :S and then the fields that divide it
    kind::Symbol
    offset::Int
    size::Int
end

# By the numbers of heedful_kind.
const KINDS = (tensor=Tensor, integer=Optional{Int64}, real=Optional{Float64}, rate=Float64, flag=Int32,
               optional_flag=Optional{Int64}, origin=NTuple{4,Int64}, steps=NTuple{3,Optional{Int64}},
               backend=Int32, backends=UInt32)

const FIELDS = Ref{Vector{Field}}()

"The fields of the problem, as the library lists them."
function fields()
    isassigned(FIELDS) && return FIELDS[]
    found = Field[]
    while (address = ccall(entry(:heedful_problem_field), Ptr{Row}, (Csize_t,), length(found))) != C_NULL
        row = unsafe_load(address)
        axes = split(unsafe_string(row.axes))
        rows = [Symbol.(split(axis, '/')) for axis in axes if first(axis) in "TS"]
        push!(found, Field(Symbol.(unsafe_string.((row.name, row.keyword)))..., count(!startswith("B"), axes), rows,
                           keys(KINDS)[row.kind + 1], row.offset, row.size))
    end
    return FIELDS[] = found
end

function field_named(name::Symbol)
    place = findfirst(field -> field.name === name, fields())
    return place === nothing ? nothing : fields()[place]
end

"heedful_problem, as words: only the table knows its layout."
struct Problem
    words::Vector{UInt64}
end

function Problem()
    words = zeros(UInt64, cld(maximum(field -> field.offset + field.size, fields()), 8))
    words[1] = sizeof(words)
    return Problem(words)
end

function Base.setindex!(problem::Problem, value, name::Symbol)
    field = field_named(name)
    GC.@preserve problem unsafe_store!(Ptr{KINDS[field.kind]}(pointer(problem.words) + field.offset), value)
    return problem
end

struct_address(problem::Problem) = Ptr{Cvoid}(pointer(problem.words))
struct_address(x) = pointer_from_objref(x)

mutable struct Results
    struct_size::Csize_t
    out::Tensor
    lse::Tensor
    lse_residual::Tensor
    backend::Int32
    for_backward::Int32
    max_logits::Tensor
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

# The `heedful` command of the Python package knows where its library lies.
function library_path()
    chosen = get(ENV, "HEEDFUL_LIBRARY", "")
    isempty(chosen) || return chosen
    in_checkout = normpath(@__DIR__, "..", "..", "build", "libheedful.so")
    isfile(in_checkout) && return in_checkout
    command = Sys.which("heedful")
    return command === nothing ? "libheedful.so.0" : readchomp(`$command info --library`)
end

function open_library()
    path = library_path()
    try
        return Libdl.dlopen(path)
    catch cause
        error("Heedful could not load $path. Install heedful with pip, so that its command is on the PATH, or set ",
              "HEEDFUL_LIBRARY to the path of libheedful.so. ", sprint(showerror, cause))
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
        check(call_with(entry(name), map(struct_address, (structs..., context))...))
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
