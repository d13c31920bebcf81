// Every family of kernels and every option at least once, in few enough variants for `make test-gpu`.
// Each case is a test of its own, so that shards compile their kernels side by side.
#include "target.h"

namespace harness {
namespace {

class Tour : public Served, public testing::WithParamInterface<const char*> {};

TEST_P(Tour, Case) { expect_right(text("B=2 H=2 T=200 S=330 ", GetParam())); }

INSTANTIATE_TEST_SUITE_P(Sizes, Tour,
                         testing::Values("D=64", "D=128 causal=1 H=4 Hk=1", "D=32 dtype=fp16",
                                         "D=128 B=9 H=8", "D=80 layout=bhtd", "D=192 Dv=128",
                                         "D=256 causal=1", "D=256 T=1100 S=1100 H=8", "D=512 T=100 S=130",
                                         "D=37 Dv=20 dtype=fp32 layout=odd", "dtype=fp32 tf32=1 T=300",
                                         "dtype=fp32 T=300 causal=1 bias=1,H,T,S", "B=9 T=29 S=29 H=4 Hk=1",
                                         "T=700 S=40", "B=1 H=1 T=2100 S=2100 causal=1",
                                         "N=2 expand=k,v,d_out layout=random"));

INSTANTIATE_TEST_SUITE_P(
    Options, Tour,
    testing::Values(
        "scale=-0.1 softcap=5 left=100 right=40", "alibi=H sinks=H diagonal=0 causal=1", "bias=1,H,T,S",
        "bias=B,1,1,S fp32=bias,d_bias", "bias=B,Hk,T,S mask=1,Hk,T,S H=4 Hk=2",
        "bias=B,H,T,S S=328 causal=1", "bias=B,H,T,S S=333 kv_starts=random",
        "B=40 T=49 S=49 D=32 bias=1,H,T,S", "bias=1,H,T,1 d_lse=1",
        "D=128 S=328 bias=1,H,T,S fp32=bias,d_bias", "dropout=0.25 seeds=B origin=5,3,70,1000",
        "q_lengths=random kv_lengths=random kv_starts=random diagonals=B lookback=B causal=1 int64=all",
        "q_packed=random kv_packed=random margin=3 max_q_len=200 max_kv_len=330 causal=1",
        "deterministic=1 repeats=1 causal=1 Hk=1", "fp32=out,d_out,d_q,d_k,d_v d_lse=1", "precise=1 causal=1",
        "invariant=1 causal=1"));

INSTANTIATE_TEST_SUITE_P(Short, Tour,
                         testing::Values("B=150 T=90 S=90 D=256 causal=1 q_packed=random kv_packed=random "
                                         "max_q_len=50 max_kv_len=50",
                                         "B=400 T=40 S=40 H=2 Hk=2 causal=1 backward=0"));

INSTANTIATE_TEST_SUITE_P(
    Sparsity, Tour,
    testing::Values("mask=B,1,T,S", "mask=1,H,T,S block_rows=64 block_keys=64", "segments=3",
                    "bias=B,1,T,S additive=both omit=d_bias", "indices=B,H index_rows=128 index_keys=128 K=2",
                    "indices=B,Hk index_keys=64 K=4 causal=1 H=8 Hk=2",
                    "indices=B,Hk index_keys=128 K=2 H=16 Hk=1 deterministic=1 repeats=1"));

INSTANTIATE_TEST_SUITE_P(
    Serving, Tour,
    testing::Values(
        "T=1 S=2100 H=8 Hk=2 D=128 backward=0",
        "T=4 S=2100 H=4 Hk=1 page=16 kv_lengths=2100,3 causal=1 left=700 sinks=H",
        "D=128 Hk=1 page=16 kv_lengths=random causal=1",
        "B=9 S=700 H=4 Hk=1 page=16 q_packed=mixed kv_lengths=700,200,400 causal=1 omit=lse_residual",
        "T=1 S=900 H=16 Hk=1 D=576 Dv=512 page=64 kv_lengths=900,70",
        "T=2 S=900 H=64 Hk=1 D=576 Dv=512 latent=1 page=64 kv_lengths=900,70 causal=1",
        "T=3 S=900 H=64 Hk=1 D=512 latent=1 indices=B,1 K=150 causal=1 sinks=H"));

INSTANTIATE_TEST_SUITE_P(
    Functions, Tour,
    testing::Values("score_mod=relative mask_mod=documents T=330 max_logits=1 deterministic=1 repeats=1",
                    "score_mod=distances mask_mod=neighbours T=1100 S=1200 D=32",
                    "score_mod=gates mask_mod=box D=128 softcap=3", "score_mod=sines mask_mod=any",
                    "score_mod=relative D=256 causal=1", "mask_mod=octaves B=1 S=900",
                    "mask_mod=table B=2 H=8 T=1030 S=1100 D=32", "score_mod=kinds",
                    "score_mod=negative mask_mod=neighbours B=900 T=40 S=40",
                    "T=1 S=900 page=16 score_mod=alibi mask_mod=blocks max_logits=1 omit=lse_residual"));

INSTANTIATE_TEST_SUITE_P(
    Fp8, Tour,
    testing::Values("cache=e4m3 scales=B,Hk T=1 S=2100 H=8 Hk=2 D=128 page=16 kv_lengths=2100,70",
                    "cache=e5m2 scales=Hk dtype=fp16 T=4 S=2100 H=8 Hk=2 causal=1",
                    "cache=e4m3 scales=Hk B=9 S=700 H=4 Hk=1 D=128 page=16 q_packed=mixed "
                    "kv_lengths=700,200,400 causal=1",
                    "cache=e4m3 scales=1 T=1 S=900 H=16 Hk=1 D=576 Dv=512 latent=1 page=64 kv_lengths=900,70",
                    "cache=e4m3 scales=B,Hk fp8_q=1 D=256 causal=1",
                    "cache=e4m3 scales=Hk fp8_q=1 D=64 S=1700 omit=lse,lse_residual"));

INSTANTIATE_TEST_SUITE_P(Companions, Tour,
                         testing::Values("op=scores causal=1 bias=1,H,T,S dropout=0.25", "op=merge parts=3"));

}  // namespace
}  // namespace harness
