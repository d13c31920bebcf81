# The deprecated functions on (head_dim * nheads, seq_len, batch...) arrays.

warn_deprecated(old, new) = Base.depwarn("`$old` is deprecated; use `$new`, which has an axis for the heads", old)

function split_heads(name, x::AbstractArray, nheads::Integer)
    nheads > 0 && size(x, 1) % nheads == 0 ||
        throw(ArgumentError("$name has $(size(x, 1)) features, which nheads = $nheads must divide"))
    return reshape(x, size(x, 1) ÷ nheads, nheads, size(x)[2:end]...)
end

"""
    out, weights = dot_product_attention(q, k, v, [bias]; nheads=1, keywords...)

Deprecated: [`scaled_dot_product_attention`](@ref) on `(D * nheads, T, batch...)` arrays. It also returns the
weights, and so takes quadratic memory.
"""
function dot_product_attention(q::AbstractArray, k::AbstractArray, v::AbstractArray, bias=nothing;
                               nheads::Integer=1, keywords...)
    warn_deprecated(:dot_product_attention, :scaled_dot_product_attention)
    q, k, v = split_heads(:q, q, nheads), split_heads(:k, k, nheads), split_heads(:v, v, nheads)
    weights = scaled_dot_product_attention_scores(q, k, bias; keywords...)
    out = apply_weights(weights, v)
    return reshape(out, size(out, 1) * nheads, size(out)[3:end]...), weights
end

"""
    dot_product_attention_scores(q, k, [bias]; [nheads], keywords...)

Deprecated: [`scaled_dot_product_attention_scores`](@ref) on `(D * nheads, T, batch...)` arrays. Without
`nheads`, arrays of four axes have their heads split already, as in NNlib 0.9.36, and others have one head.
"""
function dot_product_attention_scores(q::AbstractArray, k::AbstractArray, bias=nothing; nheads=nothing,
                                      keywords...)
    warn_deprecated(:dot_product_attention_scores, :scaled_dot_product_attention_scores)
    if nheads !== nothing || ndims(q) != 4
        q, k = split_heads(:q, q, something(nheads, 1)), split_heads(:k, k, something(nheads, 1))
    end
    return scaled_dot_product_attention_scores(q, k, bias; keywords...)
end
