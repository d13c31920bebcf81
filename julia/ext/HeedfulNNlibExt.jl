module HeedfulNNlibExt

using Heedful: Heedful
using NNlib: NNlib

# Releases up to 0.9.36 have no hook: their attention returns the weights, and so cannot be fused.
if isdefined(NNlib, :_scaled_dot_product_attention) && isdefined(NNlib, :generic_attention)
    const Float = Union{Float16,Float32,Float64}

    # An unknown keyword is of a later NNlib, which then serves the call itself.
    function serves(q, v; fdrop, mask, scale, is_causal, window=nothing, q_offset=0, q_lengths=nothing,
                    kv_lengths=nothing, segments=nothing, unknown...)
        return fdrop === identity && segments === nothing && isempty(unknown) &&
               all(in(1:576), (size(q, 1), size(v, 1))) && size(q, 2) > 0
    end

    each_sequence(x::AbstractArray) = vec(x)
    each_sequence(x) = x

    function attend(q, k, v, bias; mask, scale, is_causal, window=nothing, q_offset=0, q_lengths=nothing,
                    kv_lengths=nothing, _...)
        from_the_end = is_causal === :bottom_right
        if from_the_end && kv_lengths !== nothing && q_lengths === nothing
            q_lengths = [size(q, 3)]
        end
        return Heedful.scaled_dot_product_attention(q, k, v, bias; mask, scale, is_causal=is_causal !== false,
            window=window === nothing ? nothing : (window - 1, window - 1),
            diagonal=from_the_end ? :bottom_right : each_sequence(q_offset),
            q_lengths=each_sequence(q_lengths), kv_lengths=each_sequence(kv_lengths))
    end

    function NNlib._scaled_dot_product_attention(q::Array{T,4}, k::Array{T,4}, v::Array{T,4}, bias;
                                                 keywords...) where {T<:Float}
        return (serves(q, v; keywords...) ? attend : NNlib.generic_attention)(q, k, v, bias; keywords...)
    end

    function NNlib._is_fused_attention(q::Array{T,4}, k::Array{T,4}, v::Array{T,4}, bias;
                                       keywords...) where {T<:Float}
        generic = Tuple{AbstractArray{T,4},AbstractArray{T,4},AbstractArray{T,4},Any}
        return serves(q, v; keywords...) || invoke(NNlib._is_fused_attention, generic, q, k, v, bias; keywords...)
    end
end

end
