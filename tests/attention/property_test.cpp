// Draws shapes, strides, dtypes and all options together. HEEDFUL_TEST_DRAWS says how many, and
// HEEDFUL_TEST_SEED the first one's seed. Each is a test of its own, so that GoogleTest can shard them.
#include "harness/random.h"
#include "target.h"

namespace harness {
namespace {

class Draw {
 public:
  explicit Draw(int64_t seed, bool with_functions = false)
      : random_(seed, with_functions ? "programs" : "draw"),
        test_(case_of(text("seed=", seed))),
        most_work_(with_functions ? 20'000'000 : 120'000'000) {
    // Few options and many must both be likely: a fast path may need the others off.
    rate_ = random_.one_of({0.08, 0.25, 0.25, 0.5});
    if (backend() == "cudnn") rate_ /= 3;
    test_.op =
        random_.chance(0.86) || backend() == "cudnn" ? "attention" : random_.one_of({"scores", "merge"});
    if (with_functions && test_.op == "merge") test_.op = "attention";
    dtype_and_head_sizes();
    sizes();
    const bool wide = backend() == "hopper" && test_.op == "attention" && Random(seed, "wide").chance(0.12);
    if (wide) wide_sizes();
    if (backend() == "hopper" && !wide && Random(seed, "short").chance(0.15)) short_sizes();
    const bool fp32 = backend() == "hopper" && !wide && Random(seed, "fp32").chance(fp32_share());
    if (fp32) fp32_sizes();
    storage();
    if (test_.op != "merge") {
      lengths();
      visibility();
      modifiers();
      dropout();
    }
    results();
    if (test_.op != "merge") sparsity();
    if (test_.op == "attention") modes();
    if (wide) keep_to_wide_options();
    if (test_.op == "attention" && test_.value_size() <= test_.head_dim)
      test_.latent = random_.chance(test_.value_size() < test_.head_dim ? 0.5 : 0.05) ? 1 : 0;
    if (with_functions) functions();
    if (fp32) keep_to_fp32_options();
    if (test_.op != "merge" && lists("bf16,fp16", test_.dtype) && serves(Feature::kFp8)) eight_bits();
    if (backend() == "hopper" && test_.op == "attention" && !wide && !fp32 && !with_functions &&
        Random(seed, "query lists").chance(0.1))
      query_lists();
  }

  const Case& test() const { return test_; }

 private:
  bool option(double weight = 1) { return random_.chance(rate_ * weight); }

  std::string some_of(const std::string& names, double probability) {
    std::string chosen;
    for (const std::string& name : split(names)) {
      if (random_.chance(probability)) chosen += text(chosen.empty() ? "" : ",", name);
    }
    return chosen;
  }

  void dtype_and_head_sizes() {
    // Draws that a back end would decline by their dtype alone would be wasted.
    const bool any = lists("cpu,portable", backend());
    test_.dtype = random_.one_of({"bf16", "fp16"});
    if (any && random_.chance(0.45)) test_.dtype = on_gpu() || random_.chance(0.6) ? "fp32" : "fp64";
    const auto head_size = [&]() -> int64_t {
      if (any && random_.chance(0.08)) return random_.one_of<int64_t>({random_.between(257, 576), 512, 576});
      if (any && random_.chance(0.25)) return random_.between(1, random_.one_of({8, 140}));
      return random_.chance(0.3) ? 8 * random_.between(1, 32)
                                 : random_.one_of({32, 64, 64, 96, 128, 128, 256});
    };
    test_.head_dim = head_size();
    if (test_.op != "scores" && option()) test_.value_dim = head_size();
  }

  int64_t length() {
    if (random_.chance(0.03)) return 0;
    if (random_.chance(0.15)) return random_.one_of({1, 1, 2, 3, 4, 7, 8});
    if (random_.chance(0.3))
      return random_.one_of({16, 32, 64, 80, 96, 128, 192, 256}) + random_.between(-1, 1);
    return random_.between(1, random_.one_of({100, 300, 700}));
  }

  void sizes() {
    test_.rows = length();
    if (random_.chance(0.6)) test_.keys = test_.rows <= 8 ? length() * random_.one_of({1, 4}) : length();
    test_.batch = random_.chance(0.02) ? 0 : random_.one_of({1, 2, 2, 3, 5});
    if (option(0.6)) test_.outer = random_.one_of({1, 2, 2, 3});
    if (!test_.outer && option(0.2)) test_.batch.reset();
    test_.kv_heads = random_.one_of({1, 1, 2, 3});
    test_.heads = *test_.kv_heads * random_.one_of({1, 1, 1, 2, 3, 4, 7, 8, 16});
    const int64_t parts = random_.one_of({1, 2, 2, 3, 9, 40});
    if (test_.op == "merge") test_.parts = parts;
    // The reference must stay quick.
    const auto work = [&] {
      const int64_t keys = test_.op == "merge" ? 20 * test_.parts : test_.key_count();
      return test_.outer_size() * test_.inner_size() * test_.heads * (test_.rows + 20) * (keys + 20) *
             (test_.head_dim + test_.value_size() + 128);
    };
    while (work() > most_work_ && (test_.heads > 2 || test_.inner_size() > 1)) {
      if (test_.inner_size() > 1 && (test_.heads <= 2 || random_.chance(0.3))) {
        --*test_.batch;
      } else if (test_.heads > *test_.kv_heads) {
        test_.heads -= *test_.kv_heads;
      } else {
        test_.heads = --*test_.kv_heads;
      }
    }
  }

  // Hopper's backward kernel for short sequences, with more of them than blocks.
  void short_sizes() {
    test_.keys = random_.between(1, random_.one_of({32, 64, 140}));
    test_.rows = random_.chance(0.6) ? *test_.keys : random_.between(1, 100);
    test_.batch = random_.between(1, std::max<int64_t>((on_emulator() ? 30 : 300) / test_.heads, 1));
    test_.outer.reset();
  }

  // Hopper's kernels for head sizes above 256. Their large groups leave the reference time for few queries.
  void wide_sizes() {
    test_.head_dim = random_.chance(0.5) ? random_.one_of({512, 576}) : 32 * random_.between(9, 18);
    test_.value_dim = random_.one_of({128, 256, 384, 512, 512});
    test_.kv_heads = random_.one_of({1, 1, 2});
    test_.heads = *test_.kv_heads * random_.one_of({1, 4, 16, 16, 32});
    test_.outer.reset();
    test_.batch = random_.between(1, 2);
    test_.keys = std::min<int64_t>(test_.key_count(), 600);
    test_.rows = std::min(test_.rows, random_.between(1, 600 / test_.heads));
  }

  static double fp32_share() {
    return static_cast<double>(integer_setting("HEEDFUL_TEST_FP32_PERCENT", 15)) / 100;
  }

  void fp32_sizes() {
    test_.dtype = "fp32";
    if (test_.head_dim > 128) test_.head_dim -= 128;
    if (test_.value_size() > 128) test_.value_dim = test_.value_size() - 128;
  }

  void keep_to_fp32_options() {
    test_.invariant = test_.precise = test_.page = 0;
    test_.indices = test_.unseen = test_.score_mod = "";
    test_.index_rows = test_.index_keys = std::nullopt;
    if (test_.bias.ends_with('1')) test_.bias.back() = 'S';
    if (!test_.bias.empty()) test_.kv_starts.clear();
  }

  void gather_tokens() {
    test_.head_dim = (test_.head_dim + 63) / 64 * 64;
    test_.heads = *test_.kv_heads * random_.one_of({64, 64, 128});
    test_.indices = random_.one_of({"B,Hk", "B,1", "1,1"});
    test_.index_count = random_.between(0, 150);
    test_.alibi = test_.bias = test_.mask = "";
    test_.block_rows = test_.block_keys = std::nullopt;
    test_.dropout = 0;
    test_.deterministic = test_.segments = 0;
  }

  void keep_to_wide_options() {
    test_.invariant = 0;
    test_.additive = test_.indices = "";
    test_.index_rows = test_.index_keys = std::nullopt;
    if (test_.has_backward()) test_.precise = 0;
    if (test_.rows <= 12 && random_.chance(0.5)) {
      gather_tokens();
    } else if (!test_.bias.empty()) {
      test_.bias = "1,H,1,S";
    }
  }

  // Hopper's kernels for lists of single queries, which leave most options to the portable back end.
  void query_lists() {
    test_.indices = text(random_.one_of({"B,", "B,", "1,"}), random_.one_of({"H", "Hk", "Hk", "Hk", "1"}));
    test_.index_rows = random_.one_of({1, 1, 1, 3, 16});
    test_.index_keys = random_.one_of({64, 64, 128, 128, 192, 512});
    test_.index_count = random_.between(1, 2 + test_.key_count() / *test_.index_keys);
    test_.max_logits = random_.chance(0.2) ? 1 : 0;
    test_.value_dim = std::min<int64_t>(test_.value_size(), 128);
    test_.head_dim = std::min<int64_t>(test_.head_dim, 192);
    if (!test_.mask.empty()) test_.mask = random_.one_of({"B,1,1,S", "1,1,1,S"});
    test_.bias = test_.additive = test_.alibi = test_.cache = test_.scales = "";
    test_.seeds = test_.origin = test_.origins = test_.steps = "";
    test_.scale = test_.softcap = std::nullopt;
    test_.segments = test_.invariant = test_.fp8_q = 0;
    test_.dropout = 0;
    if (test_.page != 0) test_.kv_starts.clear();
  }

  void storage() {
    test_.layout = option(1.5) ? "random" : random_.one_of({"compact", "aligned"});
    if (option()) test_.expand = some_of("d_out,d_lse,k,v,bias,mask", 0.3);
    if (option()) test_.fp32 = some_of("bias,sinks,out,d_out,d_q,d_k,d_v,d_bias,d_sinks", 0.5);
    if (test_.dtype == "fp64") test_.fp32 = test_.op == "merge" ? "" : some_of("bias,sinks", 0.2);
    if (option()) {
      test_.int64 =
          random_.chance(0.5) ? "all" : some_of("q_lengths,kv_lengths,q_offsets,kv_segments,seeds", 0.5);
    }
    if (!on_gpu()) test_.threads = random_.one_of({1, 1, 1, 2, 3});
  }

  void lengths() {
    const auto how = [&] { return random_.chance(0.1) ? "shared" : "random"; };
    if (test_.batch && option()) {
      const int64_t sides = random_.between(0, 5);
      if (sides != 0) test_.q_packed = "random";
      if (sides != 1) test_.kv_packed = sides > 3 && !test_.keys ? "same" : "random";
      test_.margin = random_.one_of({0, 0, 1, 70});
      if (random_.chance(0.5)) test_.max_q_len = random_.one_of<int64_t>({test_.rows, 1, 100000});
      if (random_.chance(0.5)) test_.max_kv_len = random_.one_of<int64_t>({test_.key_count(), 1, 100000});
    }
    if (option()) test_.q_lengths = how();
    if (option()) test_.kv_lengths = how();
    if (option(0.6)) test_.kv_starts = how();
    if (option(0.6)) test_.segments = random_.one_of({1, 2, 3, 10});
    if (option(0.5)) {
      test_.page = random_.one_of({1, 3, 16, 16, 64, 100, 256});
      test_.kv_lengths = "random";
      test_.kv_packed.clear();
    }
  }

  std::string score_shape() {
    if (random_.chance(0.5)) return random_.one_of({"B,H,T,S", "1,H,T,S", "B,1,T,S", "1,1,T,S", "B,1,1,S"});
    std::string shape;
    for (const char* axis : {"N", "B", "H", "T", "S"}) {
      shape += text(shape.empty() ? "" : ",", random_.chance(0.4) ? "1" : axis);
    }
    return shape;
  }

  void visibility() {
    test_.causal = random_.chance(0.4) ? 1 : 0;
    const auto side = [&] { return random_.between(0, random_.one_of({2, 70, 300})); };
    if (option()) test_.left = side();
    if (option(0.6)) test_.right = side();
    if (option()) test_.diagonal = random_.chance(0.5) ? 0 : random_.between(-test_.rows, test_.key_count());
    if (!test_.diagonal && option(0.5)) test_.diagonals = random_.one_of({"B", "B", "1"});
    if (test_.left && *test_.left % 3 == 0) {
      test_.lookback = *test_.left % 2 == 0 ? "B" : "1";
      if (*test_.left < 100) test_.left.reset();
    }
    // The default diagonal may be refused.
    if (!test_.kv_lengths.empty() && test_.q_lengths.empty() && !test_.diagonal && test_.diagonals.empty() &&
        test_.rows > 1 && test_.rows >= test_.key_count() &&
        test_.rows < test_.key_count() + test_.page + 1) {
      test_.q_lengths = "random";
    }
    if (!option()) return;
    test_.mask = score_shape();
    test_.pattern = random_.one_of({"tiles", "tiles", "random"});
    if (random_.chance(0.3)) {
      test_.block_rows = random_.one_of({1, 5, 16, 64, 128, 200});
      test_.block_keys = random_.one_of({1, 3, 32, 64, 128, 1000});
    }
  }

  void modifiers() {
    if (option()) test_.scale = random_.one_of({0.0, -1.0, 0.5, 1.25}) / std::sqrt(test_.head_dim);
    if (option()) test_.softcap = random_.one_of({0.5, 2.0, 30.0});
    if (option(1.2)) test_.bias = score_shape();
    if (!test_.bias.empty() && random_.chance(0.3)) test_.holes = random_.one_of({0.1, 0.95});
    if (option()) test_.alibi = random_.one_of({"H", "B,H", "1,H"});
    if (option()) test_.sinks = random_.one_of({"H", "H", "B,H"});
  }

  void dropout() {
    if (!option() || backend() == "cudnn") return;
    test_.dropout = random_.one_of({0.1, 0.1, 0.25, 0.5, 0.6, 1.0});
    if (random_.chance(0.4)) test_.seeds = random_.one_of({"B", "1"});
    if (random_.chance(0.3)) test_.origin = "5,3,4294967290,1000";
    if (random_.chance(0.2)) test_.origins = "-1,2,77,129";
    if (random_.chance(0.2)) test_.steps = random_.one_of({"0,0,0", "0,1,1", "100,2,3"});
  }

  void results() {
    test_.backward = random_.chance(0.85) ? 1 : 0;
    test_.deterministic = option() ? 1 : 0;
    test_.d_lse = test_.op != "scores" && option() ? 1 : 0;
    test_.tf32 = test_.dtype == "fp32" && option(0.5) ? 1 : 0;
    test_.repeats = random_.chance(0.2) ? 1 : 0;
    if (!option()) return;
    test_.omit = test_.has_backward() ? some_of("lse_residual,d_q,d_k,d_v,d_bias,d_sinks", 0.4)
                                      : random_.one_of({"lse_residual", "lse,lse_residual"});
  }

  void sparsity() {
    if (test_.pattern == "tiles") test_.pattern = random_.one_of({"tiles", "tiles", "blocks", "global"});
    if (test_.segments != 0) test_.ids = random_.one_of({"runs", "any", "separated", "scattered"});
    if (!test_.bias.empty() && random_.chance(0.3)) {
      // A row of nothing but the lowest number needs lse's residual. In fp16 that number swamps no score.
      const bool swamps = lists("bf16,fp32", test_.dtype) && !lists(test_.omit, "lse_residual");
      test_.additive = swamps && backend() != "cudnn" ? random_.one_of({"inf", "lowest", "both"}) : "inf";
    }
    if (test_.q_packed == "random" && test_.kv_packed != "same" && random_.chance(0.4))
      test_.q_packed = "mixed";
    if (test_.page != 0 && serves(Feature::kUnseenPages)) test_.unseen = random_.one_of({"", "nan", "-1"});
    for (std::string* shape : {&test_.bias, &test_.mask}) {
      const size_t heads = shape->find('H');
      if (heads != std::string::npos && serves(Feature::kKeyHeadSlices) && random_.chance(0.3))
        shape->insert(heads + 1, "k");
    }
    if (!serves(Feature::kLists) || !option()) return;
    test_.indices = text(random_.one_of({"B,", "B,", "1,"}), random_.one_of({"H", "Hk", "Hk", "1"}));
    test_.index_rows = random_.one_of({1, 1, 1, 3, 16, 64, 100, 128});
    test_.index_keys = random_.one_of({1, 1, 5, 16, 64, 64, 128, 200});
    test_.index_count = random_.between(0, 2 + test_.key_count() / *test_.index_keys);
  }

  void modes() {
    if (serves(Feature::kBatchInvariant) && option(0.6)) test_.invariant = 1;
    if (!serves(Feature::kPreciseGradients) || !option(0.8)) return;
    test_.precise = 1;
    if (test_.expand.empty() && random_.chance(0.5)) test_.offset = 4;
    if (test_.offset != 0) test_.offset_by = random_.one_of({"call", "sequence", "segment"});
  }

  void functions() {
    const int64_t which = random_.between(0, 3);
    if (which != 0) test_.score_mod = "random";
    if (which != 1) test_.mask_mod = "random";
    test_.max_logits = random_.chance(0.3) ? 1 : 0;
    if (random_.chance(0.4) && test_.int64 != "all") test_.int64 += ",captured";
    if (random_.chance(0.3)) test_.fp32 += ",captured";
  }

  // It takes the backward pass's place, so mostly in cases that have none.
  void eight_bits() {
    if (!random_.chance(test_.has_backward() ? 0.08 : 0.4)) return;
    test_.cache = random_.one_of({"e4m3", "e4m3", "e5m2"});
    test_.scales = random_.one_of({"", "1", "Hk", "B,Hk", "B,Hk"});
    test_.fp8_q = test_.cache == "e4m3" && test_.dtype == "bf16" && random_.chance(0.3) ? 1 : 0;
  }

  Random random_;
  Case test_;
  int64_t most_work_;
  double rate_ = 0;
};

class Property : public Served, public testing::WithParamInterface<int64_t> {
 protected:
  // Our own back ends fail at the first draw that they decline. cuDNN may decline four in five.
  static void TearDownTestSuite() {
    constexpr int kEnoughToTell = 40;
    EXPECT_TRUE(drawn < kEnoughToTell || 5 * served >= drawn) << "served " << served << " of " << drawn;
  }

  static inline int drawn = 0;
  static inline int served = 0;
};

TEST_P(Property, AgreesWithTheReference) {
  ++drawn;
  if (!expect_right(make_inputs(Draw(GetParam()).test())).empty()) ++served;
}

INSTANTIATE_TEST_SUITE_P(Draws, Property, seeds(1), testing::PrintToStringParamName());

class Programs : public Served, public testing::WithParamInterface<int64_t> {};

TEST_P(Programs, AgreeWithTheReference) {
  if (!serves(Feature::kFunctions)) GTEST_SKIP() << "this back end has no functions";
  expect_right(make_inputs(Draw(GetParam(), true).test()));
}

// On a GPU each is a compilation.
INSTANTIATE_TEST_SUITE_P(Draws, Programs, seeds(7), testing::PrintToStringParamName());

}  // namespace
}  // namespace harness
