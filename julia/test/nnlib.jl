using NNlib: NNlib

@testset "NNlib" begin
    @test Base.get_extension(Heedful, :HeedfulNNlibExt) !== nothing
    # The deprecation warnings are tested elsewhere.
    quietly(f) = Base.with_logger(f, Base.NullLogger())
    agree(ours, theirs) = typeof(ours) == typeof(theirs) && size(ours) == size(theirs) && ours ≈ theirs

    @testset "its own attention still works" begin
        q, k, v = randn(8, 2, 5, 3), randn(8, 2, 7, 3), randn(6, 2, 7, 3)
        joined(x) = reshape(x, :, size(x)[3:end]...)
        out, weights = quietly(() -> NNlib.dot_product_attention(joined(q), joined(k), joined(v); nheads=2))
        @test out ≈ joined(formula(q, k, v).out)
        @test weights ≈ formula(q, k, v).weights
    end

    @testset "packed heads, $T, batch $batch" for (T, batch) in
                                                  ((Float64, ()), (Float64, (3,)), (Float64, (2, 3)), (Float32, (3,)))
        q, k, v = randn(T, 8, 5, batch...), randn(T, 8, 7, batch...), randn(T, 12, 7, batch...)
        # Every query keeps a key, since an empty row is NaN in NNlib.
        mask = rand(7, 5) .< 0.6
        mask[1, :] .= true
        # NNlib takes the batch axes of a bias or a mask as one.
        merged = (randn(T, 7, 5, 2, prod(batch)), (; nheads=2, mask=mask .| (rand(7, 5, 1, prod(batch)) .< 0.5)))
        for (bias, keywords) in ((nothing, (;)), (randn(T, 7, 5, 4), (; nheads=4)), (randn(T, 7), (; nheads=2, mask)),
                                 (nothing, (; nheads=2, fdrop=weights -> weights .^ 2)), merged)
            ours = quietly(() -> Heedful.dot_product_attention(q, k, v, bias; keywords...))
            theirs = quietly(() -> NNlib.dot_product_attention(q, k, v, bias; keywords...))
            @test agree(ours[1], theirs[1])
            @test agree(ours[2], theirs[2])
        end
    end

    @testset "scores and masks" begin
        q, k, bias = randn(8, 2, 5, 3), randn(8, 2, 5, 3), randn(5, 5, 1, 3)
        for dims in 1:4
            @test agree(Heedful.make_causal_mask(q; dims), NNlib.make_causal_mask(q; dims))
        end
        for keywords in ((;), (; mask=Heedful.make_causal_mask(q)), (; fdrop=weights -> 2weights))
            @test quietly(() -> agree(Heedful.dot_product_attention_scores(q, k, bias; keywords...),
                                      NNlib.dot_product_attention_scores(q, k, bias; keywords...)))
        end
    end
end
