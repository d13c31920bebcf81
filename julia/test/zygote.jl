using Zygote: Zygote

@testset "Zygote" begin
    q, k, v = qkv(2)
    bias, sinks, mask = randn(7, 1, 4), randn(4), rand(7, 5) .< 0.7
    total(x) = sum(sin.(x))

    function check(loss, inputs...)
        value, gradients = Zygote.withgradient(loss, inputs...)
        @test value ≈ loss(inputs...)
        for (i, x) in enumerate(inputs)
            along(x) = loss(Base.setindex(inputs, x, i)...)
            @test x isa Real ? matches_difference(x -> along(x[1]), [x], [gradients[i]]) :
                  matches_difference(along, x, gradients[i])
        end
    end

    @testset "fused" begin
        check((q, k, v) -> total(sdpa(q, k, v)), q, k, v)
        check(q, k, v, bias, sinks, 0.3) do q, k, v, bias, sinks, scale
            total(sdpa(q, k, v, bias; sinks, scale, mask, is_causal=true, dropout=0.3, seed=1))
        end
    end
    @testset "a lazy cotangent, and a mask made on the way" begin
        check(x -> sum(sdpa(x, x, x; mask=make_causal_mask(x))), q)
    end
    @testset "lse alone" begin
        check(q -> total(sdpa(q, k, v; return_lse=true)[2]), q)
    end
    @testset "scores and fdrop" begin
        check((q, k, bias) -> total(scores(q, k, bias)), q, k, bias)
        check((q, v, factor) -> total(sdpa(q, k, v; fdrop=weights -> factor .* weights)), q, v, 2.0)
    end
    @testset "merging" begin
        halves(q) = sdpa(q, k, v; return_lse=true), sdpa(q, 2k, -v; return_lse=true)
        check(q -> ((a, b) = halves(q); total(merge_attention([a[1], b[1]], [a[2], b[2]])[1])), q)
        check(q -> ((a, b) = halves(q); total(merge_attention((a[1], b[1]), (a[2], b[2]))[2])), q)
    end
    @testset "packed heads" begin
        Base.with_logger(Base.NullLogger()) do
            check(x -> total(dot_product_attention(x, x, x; nheads=2)[1]), randn(8, 5, 2))
            check(randn(8, 5, 2, 3), randn(5, 5, 1, 6)) do x, merged_bias
                total(dot_product_attention(x, x, x, merged_bias; nheads=2)[1])
            end
            check(x -> total(dot_product_attention_scores(x, x; nheads=2)), randn(8, 5, 2))
        end
    end
    @testset "a bias of another type" begin
        low = map(x -> Float32.(x), (q, k, v))
        d_bias = only(Zygote.gradient(bias -> sum(sdpa(low..., bias)), bias))
        @test d_bias ≈ attention_pullback(q, k, v, bias)[2](ones(6, 4, 5, 2)).bias rtol = 1e-4
    end
end
