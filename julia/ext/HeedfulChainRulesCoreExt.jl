module HeedfulChainRulesCoreExt

using ChainRulesCore: ChainRulesCore, @non_differentiable, @not_implemented, @thunk, AbstractZero, NoTangent,
                      Tangent, unthunk
using Heedful: Heedful, DIFFERENTIABLE

@non_differentiable Heedful.Options(::Any)
@non_differentiable Heedful.check_unfused(::Any...)
@non_differentiable Heedful.make_causal_mask(::Any)
@non_differentiable Heedful.warn_deprecated(::Any...)

given(tangent) = unthunk(tangent) isa AbstractZero ? nothing : unthunk(tangent)
given(tangent, i) = (whole = given(tangent); whole === nothing ? nothing : given(whole[i]))
tangent(gradient) = something(gradient, NoTangent())

# The scores depend on the scale only through scale * q.
function scale_tangent(scale, q, d_q)
    scale === nothing && return NoTangent()
    iszero(scale) && return @not_implemented("Heedful has no gradient for a scale of 0")
    T = Heedful.lse_eltype(eltype(q))
    return @thunk mapreduce((a, b) -> T(a) * T(b), +, q, d_q; init=zero(T)) / scale
end

function ChainRulesCore.rrule(::typeof(Heedful.fused), q, k, v, bias, sinks, scale, options)
    results, backward = Heedful.attention_pass(q, k, v, bias, sinks, scale, options, true)
    function pullback(d_results)
        gradients = backward(given(d_results, 1), given(d_results, 2), DIFFERENTIABLE)
        return NoTangent(), map(tangent, gradients)..., scale_tangent(scale, q, gradients[1]), NoTangent()
    end
    return results, pullback
end

function ChainRulesCore.rrule(::typeof(Heedful.weigh), q, k, bias, sinks, scale, options)
    weights, backward = Heedful.scores_pass(q, k, bias, sinks, scale, options)
    function pullback(d_weights)
        d_q, d_k, _, d_bias, d_sinks = backward(@something(given(d_weights), zero(weights)), DIFFERENTIABLE)
        return NoTangent(), d_q, d_k, tangent(d_bias), tangent(d_sinks), scale_tangent(scale, q, d_q), NoTangent()
    end
    return weights, pullback
end

function ChainRulesCore.rrule(::typeof(Heedful.apply_weights), weights, v)
    out, backward = Heedful.product_pass(weights, v)
    return out, d_out -> (NoTangent(), backward(@something(given(d_out), zero(out)))...)
end

function ChainRulesCore.rrule(::typeof(Heedful.merge_attention), outs, lses)
    results, backward = Heedful.merge_pass(outs, lses)
    like(parts, gradients) = parts isa Tuple ? Tangent{typeof(parts)}(gradients...) : gradients
    function pullback(d_results)
        d_outs, d_lses = backward(given(d_results, 1), given(d_results, 2))
        return NoTangent(), like(outs, d_outs), like(lses, d_lses)
    end
    return results, pullback
end

end
