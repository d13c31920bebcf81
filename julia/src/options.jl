# The keywords, sorted into the fields of the ABI's problem. Values and sizes are the library's to judge.

"What has no gradient: `arrays` and `numbers` by the names of the problem's fields."
struct Options
    arrays::Dict{Symbol,AbstractArray}
    numbers::Dict{Symbol,Any}
    out_eltype::Union{Nothing,DataType}
end

expect(name, value, T, what) =
    value isa T ? value : throw(ArgumentError("$name is $(repr(value; context=:limit => true)), but must be $what"))

function pair(name, value, what)
    Side = Union{Nothing,Integer}
    return value === nothing ? (nothing, nothing) : expect(name, value, Tuple{Side,Side}, what)
end

const ARRAY_KEYWORDS = (:mask, :alibi, :q_lengths, :kv_lengths, :kv_starts, :q_segments, :kv_segments, :q_offsets,
                        :kv_offsets, :page_table)

function Options(keywords)
    @nospecialize
    left = Dict{Symbol,Any}(name => value for (name, value) in pairs(keywords) if value !== nothing)
    take(name, T, what, default=nothing) = haskey(left, name) ? expect(name, pop!(left, name), T, what) : default
    arrays, numbers = Dict{Symbol,AbstractArray}(), Dict{Symbol,Any}()

    for name in ARRAY_KEYWORDS
        haskey(left, name) && (arrays[name] = readable(take(name, AbstractArray, "an array")))
    end
    numbers[:causal] = take(:is_causal, Bool, "true or false", false)
    numbers[:deterministic] = take(:deterministic, Bool, "true or false", false)
    numbers[:softcap] = take(:softcap, Real, "a number")
    numbers[:dropout] = take(:dropout, Real, "a number", 0)
    numbers[:max_q_len] = take(:max_q_len, Integer, "an integer")
    numbers[:max_kv_len] = take(:max_kv_len, Integer, "an integer")
    numbers[:backend] = backend_number(take(:backend, Union{Symbol,AbstractString}, "a name", :auto))
    numbers[:window_left], numbers[:window_right] =
        pair(:window, pop!(left, :window, nothing), "(left, right), each an integer or nothing")
    numbers[:mask_block_keys], numbers[:mask_block_rows] =
        pair(:mask_block, pop!(left, :mask_block, nothing), "(keys, queries)")

    get(left, :diagonal, 0) === :bottom_right ? delete!(left, :diagonal) : get!(left, :diagonal, 0)
    numbers[:dropout] > 0 && get!(() -> rand(Int64), left, :seed)
    for (name, on_device, what) in ((:diagonal, :diagonals, "an integer, an array or :bottom_right"),
                                    (:seed, :seeds, "an integer or an array"))
        value = take(name, Union{Integer,AbstractArray}, what)
        value isa AbstractArray && (arrays[on_device] = readable(value))
        value isa Integer && (numbers[name] = name === :seed ? value % Int64 : value)
    end
    out_eltype = take(:out_eltype, DataType, "a type")
    isempty(left) || throw(ArgumentError("$(first(keys(left))) is not a keyword of Heedful's attention"))
    return Options(arrays, numbers, out_eltype)
end

"Broadcasting would promote a bias of any type, but the library takes q's or Float32."
as_logits(x::AbstractArray, T) = eltype(x) in (T, Float32) ? x : (T == Float64 ? T : Float32).(x)
as_logits(::Nothing, T) = nothing
as_logits(x, T) = throw(ArgumentError("the bias or the sinks are a $(typeof(x)), but must be an array"))
