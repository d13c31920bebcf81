# The deprecated functions on (head_dim * nheads, seq_len, batch...) arrays.

warn_deprecated(old, new) = Base.depwarn("`$old` is deprecated; use `$new`, which has an axis for the heads", old)

function split_heads(name, x::AbstractArray, nheads::Integer)
    nheads > 0 && size(x, 1) % nheads == 0 ||
        throw(ArgumentError("$name has $(size(x, 1)) features, which nheads = $nheads must divide"))
    return reshape(x, size(x, 1) ÷ nheads, nheads, size(x)[2:end]...)
end

"NNlib 0.9.36 merges the batch axes before it broadcasts, so a bias or a mask written for it has them as one."
function split_batch(x, batch::Tuple)
    is_merged = x isa AbstractArray && ndims(x) == 4 && length(batch) != 1 && size(x, 4) == prod(batch)
    return is_merged ? reshape(x, size(x)[1:3]..., batch...) : x
end

"""
    out, weights = dot_product_attention(q, k, v, [bias]; nheads=1, keywords...)

Deprecated: [`scaled_dot_product_attention`](@ref) on `(D * nheads, T, batch...)` arrays. It also returns the
weights, and so takes quadratic memory. `bias` and `mask` may have the batch axes merged into one.
"""
function dot_product_attention(q::AbstractArray, k::AbstractArray, v::AbstractArray, bias=nothing;
                               nheads::Integer=1, mask=nothing, keywords...)
    warn_deprecated(:dot_product_attention, :scaled_dot_product_attention)
    q, k, v = split_heads(:q, q, nheads), split_heads(:k, k, nheads), split_heads(:v, v, nheads)
    batch = size(q)[4:end]
    weights = scaled_dot_product_attention_scores(q, k, split_batch(bias, batch); mask=split_batch(mask, batch),
                                                  keywords...)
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
