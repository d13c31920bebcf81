using Heedful, Random, Test

const sdpa = scaled_dot_product_attention
const scores = scaled_dot_product_attention_scores
Random.seed!(0)

"The plain formula, for one batch axis. `keep(j, i, b)` says whether query i sees key j."
function formula(q, k, v, bias=0.0; keep=(j, i, b) -> true, scale=1 / √size(q, 1), cap=identity, sinks=nothing)
    (_, H, T, B), S = size(q), size(k, 3)
    biases = zeros(S, T, H, B) .+ bias
    out, lse, weights = zeros(size(v, 1), H, T, B), zeros(T, H, B), zeros(S, T, H, B)
    for b in 1:B, h in 1:H, i in 1:T
        g = cld(h, H ÷ size(k, 2))
        terms = [keep(j, i, b) * exp(cap(scale * q[:, h, i, b]' * k[:, g, j, b]) + biases[j, i, h, b]) for j in 1:S]
        total = sum(terms) + (sinks === nothing ? 0 : exp(sinks[h]))
        lse[i, h, b] = log(total)
        total > 0 && (weights[:, i, h, b] = terms / total)
        out[:, h, i, b] = v[:, g, :, b] * weights[:, i, h, b]
    end
    return (; out, lse, weights)
end

"Whether `gradient` predicts the central difference of `loss` along a random direction."
function matches_difference(loss, x, gradient)
    step = 1e-6 * randn(size(x))
    return size(gradient) == size(x) && isapprox(sum(gradient .* step), (loss(x + step) - loss(x - step)) / 2; rtol=1e-5)
end

qkv(batch...) = randn(8, 4, 5, batch...), randn(8, 2, 7, batch...), randn(6, 2, 7, batch...)
flat(x) = reshape(x, size(x)[1:3]..., :)

@testset "Heedful" begin
    q, k, v = qkv(2)
    bias, sinks, mask = randn(7, 5, 4), randn(4), rand(7, 5) .< 0.7

    @testset "options" begin
        @test sdpa(q, k, v) ≈ formula(q, k, v).out
        @test sdpa(q, k, v, bias; mask, scale=0.2) ≈ formula(q, k, v, bias; keep=(j, i, b) -> mask[j, i], scale=0.2).out
        @test sdpa(q, k, v; is_causal=true) ≈ formula(q, k, v; keep=(j, i, b) -> j <= i).out
        @test sdpa(q, k, v; is_causal=true, diagonal=:bottom_right) ≈ formula(q, k, v; keep=(j, i, b) -> j <= i + 2).out
        @test sdpa(q, k, v; window=(1, nothing), diagonal=[0, 3]) ≈
              formula(q, k, v; keep=(j, i, b) -> j >= i + 3(b - 1) - 1).out
        plain = formula(q, k, v, bias)
        out, maxima = sdpa(q, k, v, bias; return_max_logits=true)
        @test out ≈ plain.out
        @test maxima ≈ plain.lse + log.(maximum(plain.weights; dims=1)[1, :, :, :])
        @test first(attention_pullback(q, k, v, bias; return_lse=true, return_max_logits=true))[3] ≈ maxima
        @test_throws ArgumentError scores(q, k; return_max_logits=true)
        blocks = Bool[1 0 1; 1 1 0]
        @test sdpa(q, k, v; mask=blocks, mask_block=(4, 2)) ≈
              formula(q, k, v; keep=(j, i, b) -> blocks[cld(j, 4), cld(i, 2)]).out

        q_segments, kv_segments, alibi = rand(0:1, 5, 2), rand(0:1, 7, 2), rand(Float32, 4)
        q_lengths, kv_lengths, kv_starts = [5, 3], Int32[6, 7], [2, 0]
        out, lse = sdpa(q, k, v; softcap=2, alibi, sinks, q_segments, kv_segments, q_lengths, kv_lengths, kv_starts,
                        return_lse=true, deterministic=true, backend=:cpu)
        keep(j, i, b) = i <= q_lengths[b] && kv_starts[b] < j <= kv_lengths[b] && q_segments[i, b] == kv_segments[j, b]
        distances = [-Float64(slope) * abs(i - j) for j in 1:7, i in 1:5, slope in alibi]
        expected = formula(q, k, v, distances; keep, sinks, cap=s -> 2tanh(s / 2))
        @test out ≈ expected.out
        @test lse[1:3, :, :] ≈ expected.lse[1:3, :, :]
        @test all(==(-Inf), lse[4:5, :, 2])
    end

    @testset "options that only the library's table names" begin
        lists = rand(0:2, 1, 3, 2, 2)
        listed = repeat([lists[1, i, g, b] == j for j in 0:2, i in 1:3, g in 1:2, b in 1:2]; inner=(1, 1, 2, 1))
        @test sdpa(q, k, v; kv_indices=lists, index_block=(3, 2), batch_invariant=true) ≈
              sdpa(q, k, v; mask=listed, mask_block=(3, 2))

        @test sdpa(q, k, v; lookback=[2, 2]) ≈ sdpa(q, k, v; window=(2, nothing))

        rows = rand(0:6, 1, 5, 2, 2)
        packed_rows = reshape(permutedims(rows, (1, 2, 4, 3)), 1, 10, 2)
        @test sdpa(reshape(q, 8, 4, 10), k, v; q_offsets=[0, 5, 10], kv_indices=packed_rows) ≈
              reshape(sdpa(q, k, v; kv_indices=rows), 6, 4, 10)
        @test sdpa(reshape(q, 8, 4, 10), k, v; q_offsets=[0, 5, 10], kv_indices=lists, index_block=(3, 2)) ≈
              reshape(sdpa(q, k, v; mask=listed, mask_block=(3, 2)), 6, 4, 10)
    end

    @testset "packed sequences and pages" begin
        packed(x) = reshape(x, size(x, 1), size(x, 2), :)
        offsets = (q_offsets=[0, 5, 10], kv_offsets=[0, 7, 14])
        @test sdpa(packed(q), packed(k), packed(v), bias; offsets...) ≈ packed(sdpa(q, k, v, bias))
        @test scores(packed(q), packed(k); offsets...) ≈ scores(q, k)
        @test sdpa(q, k, v; page_table=[1 0], kv_lengths=[7, 7]) ≈ sdpa(q, k[:, :, :, [2, 1]], v[:, :, :, [2, 1]])
    end

    @testset "$T" for (T, tolerance) in ((Float32, 1e-5), (Float16, 4e-3))
        low = map(x -> T.(x), (q, k, v))
        out = sdpa(low..., bias)
        @test eltype(out) == T
        @test out ≈ formula(map(x -> Float64.(x), low)..., bias).out rtol = tolerance
        @test eltype(sdpa(low...; out_eltype=Float32)) == Float32
    end

    @testset "BFloat16" begin
        if isdefined(Core, :BFloat16)
            # Without BFloat16s.jl the type has no arithmetic, so its bits are cut from a Float32's.
            narrow(x) = reinterpret(Core.BFloat16, UInt16.(reinterpret(UInt32, Float32.(x)) .>> 16))
            wide(x) = Float64.(reinterpret(Float32, UInt32.(reinterpret(UInt16, x)) .<< 16))
            low = map(narrow, (q, k, v))
            @test wide(sdpa(low...)) ≈ formula(map(wide, low)...).out rtol = 2e-2
        else
            @test_skip "Core has BFloat16 from Julia 1.11"
        end
    end

    @testset "views are read in place" begin
        fused, heads_first = randn(64, 6, 512, 2), randn(64, 512, 2, 2)
        parts = @views fused[:, 1:2, 1:1, :], fused[:, 3:4, end:-1:1, :], PermutedDimsArray(heads_first, (1, 3, 2, 4))
        @test sdpa(parts...) ≈ sdpa(map(Array, parts)...)
        dense = map(Array, parts)
        @test @allocated(sdpa(parts...)) - @allocated(sdpa(dense...)) < sizeof(heads_first) ÷ 10
        @test sdpa(view(q, :, :, [2, 1], :), k, v) ≈ sdpa(q, k, v)[:, :, [2, 1], :]
    end

    @testset "batch axes $batch, bias $bias_batch" for (batch, bias_batch) in
                                                       (((), ()), ((2, 3), (1, 3)), ((2, 3, 2), (1, 1, 1)), ((2, 3, 2), (2, 1, 1)))
        inputs = (qkv(batch...)..., randn(7, 5, 1, bias_batch...))
        spread(bias) = flat(zeros(7, 5, 1, batch...) .+ bias)
        out, pullback = attention_pullback(inputs...; sinks)
        @test flat(out) ≈ formula(map(flat, inputs[1:3])..., spread(inputs[4]); sinks).out
        d_out = randn(size(out))
        gradients = pullback(d_out)
        for i in 1:4
            loss(x) = (given = Base.setindex(inputs, x, i);
                       sum(formula(map(flat, given[1:3])..., spread(given[4]); sinks).out .* flat(d_out)))
            @test matches_difference(loss, inputs[i], gradients[i])
        end
        @test matches_difference(sinks -> sum(sdpa(inputs...; sinks) .* d_out), sinks, gradients.sinks)
        @test flat(sdpa(inputs...; dropout=0.5, seed=1)) ≈
              sdpa(map(flat, inputs[1:3])..., spread(inputs[4]); dropout=0.5, seed=1)
    end

    @testset "pullback with dropout and lse" begin
        options = (dropout=0.3, seed=typemax(UInt64), is_causal=true, return_lse=true)
        (out, lse), pullback = attention_pullback(q, k, v; options...)
        d_out, d_lse = randn(size(out)), randn(size(lse))
        gradients = pullback(d_out, d_lse; wanted=(:k,))
        @test matches_difference(k -> sum(map((x, d) -> sum(x .* d), sdpa(q, k, v; options...), (d_out, d_lse))), k, gradients.k)
        @test gradients.q === gradients.bias === nothing
        @test sdpa(q, k, v; dropout=0.3) != sdpa(q, k, v; dropout=0.3)
    end

    @testset "empty" begin
        @test size(sdpa(qkv(0)...)) == (6, 4, 5, 0)
        out, pullback = attention_pullback(q, k[:, :, 1:0, :], v[:, :, 1:0, :])
        @test iszero(out) && iszero(pullback(out .+ 1).q)
    end

    @testset "scores, fdrop and merging" begin
        expected = formula(q, k, v, bias)
        @test scores(q, k, bias) ≈ expected.weights
        @test sdpa(q, k, v, bias; fdrop=weights -> 2weights) ≈ 2expected.out
        @test sdpa(q, q, q; mask=make_causal_mask(q)) ≈ sdpa(q, q, q; is_causal=true)
        halves = [sdpa(q, k[:, :, r, :], v[:, :, r, :], bias[r, :, :]; return_lse=true) for r in (1:3, 4:7)]
        @test all(merge_attention(first.(halves), last.(halves)) .≈ (expected.out, expected.lse))
        @test Heedful.explain(q, k, v).backend === :cpu
        @test Heedful.explain(q, k, v).declined[:hopper] == "the tensors are on the CPU"
    end

    @testset "sizes of results that no call of the library has" begin
        x = randn(8, 2, 5, 2, 3, 0)  # the bias keeps these batch axes from folding
        @test size.(sdpa(x, x, x, randn(5, 5, 1, 2); return_lse=true)) == (size(x), (5, 2, 2, 3, 0))
        x = randn(8, 2, 5)
        @test size.(sdpa(x, x, x; kv_offsets=[0, 5], return_lse=true)) == (size(x), (5, 2))
        @test size(scores(x, x; q_offsets=[0, 2, 5], kv_offsets=[0, 1, 5])) == (4, 3, 2, 2)
    end

    @testset "packed heads" begin
        joined(x) = reshape(x, :, size(x)[3:end]...)
        expected = formula(k, k, v)
        out, weights = @test_deprecated dot_product_attention(joined(k), joined(k), joined(v); nheads=2)
        @test out ≈ joined(expected.out) && weights ≈ expected.weights
        @test (@test_deprecated dot_product_attention_scores(joined(k), joined(k); nheads=2)) ≈ expected.weights

        x, merged_bias, merged_mask = randn(4, 2, 5, 2, 3), randn(5, 5, 2, 6), rand(5, 5, 1, 6) .< 0.7
        expected = formula(flat(x), flat(x), flat(x), merged_bias; keep=(j, i, b) -> merged_mask[j, i, 1, b])
        out, _ = @test_deprecated dot_product_attention(joined(x), joined(x), joined(x), merged_bias; nheads=2,
                                                        mask=merged_mask)
        @test out ≈ reshape(expected.out, 8, 5, 2, 3)
    end

    @testset "errors" begin
        for (message, call) in (
            "k has" => () -> sdpa(q, k[1:7, :, :, :], v),
            "q has size (8, 4)" => () -> sdpa(q[:, :, 1, 1], k, v),
            "batch axes are (2,)" => () -> sdpa(q, k[:, :, :, 1:1], v),
            "mask has" => () -> sdpa(q, k, v; mask=bias),
            "kv_lengths[1] is 8" => () -> sdpa(q, k, v; kv_lengths=[1, 8]),
            "causal is not a keyword" => () -> sdpa(q, k, v; causal=true),
            "dropout is true" => () -> sdpa(q, k, v; dropout=true),
            "window is 3" => () -> sdpa(q, k, v; window=3),
            "element type ComplexF64" => () -> sdpa(complex(q), k, v),
            "d_out is a" => () -> attention_pullback(q, k, v)[2](q),
            "fdrop must be identity" => () -> attention_pullback(q, k, v; fdrop=abs),
        )
            @test_throws ArgumentError call()
            @test_throws message call()
        end
    end

    for (package, file) in ("ChainRulesCore" => "rules.jl", "NNlib" => "nnlib.jl", "Zygote" => "zygote.jl")
        if Base.find_package(package) === nothing
            @test_skip "$file needs $package; docs/julia.md says how to run it"
        else
            include(file)
        end
    end
end
