using ChainRulesCore: NoTangent, Tangent, ZeroTangent, rrule, unthunk

@testset "rules" begin
    q, k, v = qkv(2)
    bias, sinks, options = randn(7, 1, 4), randn(4), Heedful.Options((is_causal=true, softcap=3))
    dot(a::AbstractArray, b) = sum(a .* b)
    dot(a::Tuple, b) = sum(dot.(a, b))
    like(x) = x isa Tuple ? map(like, x) : randn(size(x))

    @testset "$f" for (f, arguments) in ((Heedful.fused, (q, k, v, bias, sinks, 0.3, options)),
                                         (Heedful.weigh, (q, k, bias, sinks, 0.3, options)),
                                         (Heedful.apply_weights, (randn(7, 5, 4, 2), v)))
        result, pullback = rrule(f, arguments...)
        d_result = like(result)
        tangents = pullback(result isa Tuple ? Tangent{typeof(result)}(d_result...) : d_result)
        @test length(tangents) == length(arguments) + 1
        for (i, x) in enumerate(arguments)
            loss(x) = dot(f(Base.setindex(arguments, x, i)...), d_result)
            x isa AbstractArray && @test matches_difference(loss, x, tangents[i + 1])
            x isa Real && @test matches_difference(x -> loss(x[1]), [x], [unthunk(tangents[i + 1])])
        end
    end

    results, pullback = rrule(Heedful.fused, q, k, v, nothing, nothing, nothing, options)
    tangents = pullback(Tangent{typeof(results)}(ZeroTangent(), ones(size(results[2]))))
    @test iszero(tangents[4]) && !iszero(tangents[2]) && tangents[5] isa NoTangent

    outs, lses = [randn(6, 4, 5, 2) for _ in 1:2], (randn(5, 4, 2), randn(5, 4, 2))
    merged, pullback = rrule(merge_attention, outs, lses)
    d_merged = like(merged)
    _, d_outs, d_lses = pullback(Tangent{typeof(merged)}(d_merged...))
    @test matches_difference(x -> dot(merge_attention([x, outs[2]], lses), d_merged), outs[1], d_outs[1])
    @test matches_difference(x -> dot(merge_attention(outs, (lses[1], x)), d_merged), lses[2], d_lses[2])
end
