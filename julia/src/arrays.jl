# Julia's arrays as the ABI's tensors: the same memory, with the axes in reverse.

# The CUDA extension adds a method to each of these four.
address_of(pointer::Ptr) = UInt(pointer)
device_of(::DenseArray) = nothing
stream_of(::DenseArray) = UInt(0)
release(::DenseArray) = nothing

address_of(pointer) = throw(ArgumentError("an array lies behind a $(typeof(pointer)), on a device that Heedful lacks"))

"The array that holds the memory of `x`."
storage(x::AbstractArray) = parent(x) === x ? x : storage(parent(x))

is_strided(x) = x isa StridedArray && storage(x) isa DenseArray
is_strided(x::PermutedDimsArray) = is_strided(parent(x))

first_element(x) = pointer(x)
first_element(x::PermutedDimsArray) = first_element(parent(x))

"`x` itself if it has strides, and otherwise a copy, as of a BitArray."
function readable(x::AbstractArray)
    is_strided(x) && return x
    return storage(x) isa DenseArray ? similar(storage(x), eltype(x), size(x)) .= x : Array(x)
end
readable(::Nothing) = nothing

"A gradient as an array like `result`. Autodiff may give a lazy one, or one of another type."
function cotangent(name, gradient, result)
    gradient isa AbstractArray && size(gradient) == size(result) ||
        throw(ArgumentError("$name is a $(summary(gradient)), but must be an array of size $(size(result))"))
    return is_strided(gradient) && eltype(gradient) == eltype(result) ? gradient : similar(result) .= gradient
end

const DTYPES = Dict(Bool => 1, Int32 => 2, Int64 => 3, Float16 => 4, Float32 => 6, Float64 => 7)

function dtype_of(name, T)
    haskey(DTYPES, T) && return DTYPES[T]
    # BFloat16s.jl's own type, or Core's.
    T isa DataType && nameof(T) === :BFloat16 && sizeof(T) == 2 && return 5
    throw(ArgumentError("$name has element type $T, but Heedful takes only Bool, Int32, Int64, Float16, " *
                        "BFloat16, Float32 and Float64"))
end

"An array's memory, in Julia's order of axes. The first `own` axes are not batch axes."
struct View
    address::UInt
    dtype::Int32
    element_bytes::Int
    device::Union{Nothing,Int}
    own::Int
    sizes::Vector{Int}
    strides::Vector{Int}
end

"As in broadcasting, missing axes up to `rank` have size 1."
function View(name, x::AbstractArray, own::Int, rank::Int)
    ndims(x) <= rank || throw(ArgumentError("$name has size $(size(x)), but must have at most $rank axes"))
    sizes, steps = ones(Int, rank), zeros(Int, rank)
    copyto!(sizes, size(x))
    copyto!(steps, strides(x))
    # An empty array has strides of 0, which the ABI would take for a result that overlaps itself.
    isempty(x) && fill!(steps, 1)
    address = address_of(first_element(x))
    return View(address, dtype_of(name, eltype(x)), sizeof(eltype(x)), device_of(storage(x)), own, sizes, steps)
end

with_axes(v::View, sizes, steps, offset=0) =
    View(v.address + (offset * v.element_bytes) % UInt, v.dtype, v.element_bytes, v.device, v.own, sizes, steps)

batch_axes(v::View) = (v.own + 1):length(v.sizes)

"The view with its batch axes as one, or nothing if they are neither all 1 nor evenly spaced."
function folded(v::View, batch::Vector{Int})
    isempty(batch_axes(v)) && return v
    moving = [axis for axis in batch_axes(v) if v.sizes[axis] != 1]
    isempty(moving) || v.sizes[batch_axes(v)] == batch || return nothing
    all(v.strides[b] == v.strides[a] * v.sizes[a] for (a, b) in zip(moving, moving[2:end])) ||
        0 in batch || return nothing
    step = isempty(moving) ? 1 : v.strides[moving[1]]
    return with_axes(v, [v.sizes[1:v.own]; prod(v.sizes[moving])], [v.strides[1:v.own]; step])
end

"The part of the view at `index` of its last batch axes."
function sliced(v::View, index::CartesianIndex)
    isempty(batch_axes(v)) && return v
    kept = length(v.sizes) - length(index)
    offset = sum((min(index[i], v.sizes[kept + i]) - 1) * v.strides[kept + i] for i in 1:length(index))
    return with_axes(v, v.sizes[1:kept], v.strides[1:kept], offset)
end

function Tensor(v::View)
    reversed(values) = ntuple(i -> get(values, length(values) + 1 - i, 0), MAX_RANK)
    steps = [size == 1 && step == 0 ? 1 : step for (size, step) in zip(v.sizes, v.strides)]
    on_gpu = v.device !== nothing
    return Tensor(v.address, v.dtype, length(v.sizes), on_gpu, something(v.device, 0), reversed(v.sizes),
                  reversed(steps))
end
