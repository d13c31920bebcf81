"Fused scaled-dot-product attention on `(head_dim, nheads, seq_len, batch...)` arrays. See docs/julia.md."
module Heedful

using Libdl: Libdl
using LinearAlgebra: mul!

export attention_pullback, dot_product_attention, dot_product_attention_scores, make_causal_mask
export merge_attention, scaled_dot_product_attention, scaled_dot_product_attention_scores

include("abi.jl")
include("arrays.jl")
include("options.jl")
include("passes.jl")
include("attention.jl")
include("packed_heads.jl")

end
