add_library(attention_harness STATIC
  harness/buffer.cpp harness/case.cpp harness/check.cpp harness/doubles.cpp harness/evaluate.cpp
  harness/functions.cpp harness/inputs.cpp harness/matrix.cpp harness/memory.cpp harness/number.cpp
  harness/patterns.cpp harness/random.cpp harness/reference.cpp harness/run.cpp)
target_include_directories(attention_harness PUBLIC .)
target_link_libraries(attention_harness PUBLIC heedful ${CMAKE_DL_LIBS})
# The harness takes most of the tests' time; the tests themselves are not worth optimising.
target_compile_options(attention_harness INTERFACE -O1
  PRIVATE -O2 -ftree-vectorize -fno-math-errno -fno-trapping-math -Wno-psabi)
# The reference is the same whichever vectors the processor has.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(attention_harness PRIVATE -ffp-contract=off)
endif()
# Sanitizers are for the product; with them, the reference would take most of the time.
target_compile_options(attention_harness PRIVATE -fno-sanitize=all)

add_executable(attention_case attention_case.cpp)
target_link_libraries(attention_case PRIVATE attention_harness)

add_executable(attention_tests
  bias_gradient_test.cpp edges_test.cpp fp32_test.cpp fp8_test.cpp functions_test.cpp harness_test.cpp
  invariance_test.cpp property_test.cpp
  resources_test.cpp shapes_test.cpp short_test.cpp sparsity_test.cpp splitting_test.cpp target.cpp
  values_test.cpp)
target_link_libraries(attention_tests PRIVATE attention_harness GTest::gtest)

function(add_attention_test name backend filter)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" "ENVIRONMENT;LABELS")
  add_test(NAME attention.${name} COMMAND attention_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(attention.${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 3600 LABELS "${arg_LABELS}"
                       ENVIRONMENT "HEEDFUL_TEST_BACKEND=${backend};OMP_WAIT_POLICY=passive;${arg_ENVIRONMENT}")
  # The longest start first, so that no core is idle at the end.
  if("emulated" IN_LIST arg_LABELS)
    set_tests_properties(attention.${name} PROPERTIES COST 1000)
  endif()
endfunction()

add_attention_test(cpu cpu *)
add_attention_test(cpu.more cpu Draws/* LABELS slow ENVIRONMENT HEEDFUL_TEST_SEED=10000 HEEDFUL_TEST_DRAWS=600)
# The first instruction set that the processor has ran above. Each of the others draws cases of its own.
set(lesser_isas generic)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  list(APPEND lesser_isas avx2 avx512 avx512_bf16)
endif()
set(seed 0)
foreach(isa IN LISTS lesser_isas)
  math(EXPR seed "${seed} + 1000")
  add_attention_test(cpu.${isa} cpu *-Fp8Accuracy.*:Large.*:Heads/*:Harness.*:Sparsity.*
    ENVIRONMENT HEEDFUL_TEST_LESSER_ISA=${isa} HEEDFUL_TEST_SEED=${seed} HEEDFUL_TEST_DRAWS=120)
  add_attention_test(cpu.${isa}.more cpu Large.*:Heads/* LABELS slow ENVIRONMENT HEEDFUL_TEST_LESSER_ISA=${isa})
endforeach()

# In shards, so that `ctest -j` compiles their kernels in parallel.
if(HEEDFUL_CUDA)
  foreach(backend hopper portable cudnn)
    foreach(shard RANGE 5)
      add_attention_test(gpu.${backend}.${shard} ${backend} *-Harness.*
        LABELS gpu ENVIRONMENT GTEST_TOTAL_SHARDS=6 GTEST_SHARD_INDEX=${shard})
    endforeach()
  endforeach()
endif()

# Each kernel variant costs the emulator a build of some seconds.
if(HEEDFUL_EMULATOR_ENVIRONMENT)
  add_dependencies(attention_tests heedful_emulator)
  foreach(backend hopper portable)
    # Without the kernels for short sequences, which have a variant for each 16 keys and their own test below.
    add_attention_test(emulated.${backend} ${backend} Options/Pairs.*:Workspace.*
      LABELS emulated ENVIRONMENT ${HEEDFUL_EMULATOR_ENVIRONMENT}
      "HEEDFUL_HOPPER_TUNE=backward.short.cost_factor=1e9 backward.whole.time=1e9")
    add_attention_test(emulated.${backend}.more ${backend}
      Shapes*:*Values.*:Conventions.*:Splitting.*:Sparsity.*:Draws/*
      LABELS emulated slow ENVIRONMENT ${HEEDFUL_EMULATOR_ENVIRONMENT} HEEDFUL_TEST_DRAWS=20)
  endforeach()
  add_attention_test(emulated.hopper.functions hopper */Functions.*:MaxLogits.*
    LABELS emulated slow ENVIRONMENT ${HEEDFUL_EMULATOR_ENVIRONMENT})
  add_attention_test(emulated.hopper.short hopper ShortSequences.*:BiasGradient.*
    LABELS emulated ENVIRONMENT ${HEEDFUL_EMULATOR_ENVIRONMENT})
  add_attention_test(emulated.hopper.fp32 hopper Fp32.*
    LABELS emulated ENVIRONMENT ${HEEDFUL_EMULATOR_ENVIRONMENT})
  add_attention_test(emulated.hopper.fp8 hopper Fp8.*:Fp8Options.*
    LABELS emulated ENVIRONMENT ${HEEDFUL_EMULATOR_ENVIRONMENT})
  # Before sm_90 the decode kernel widens fp8 by shifts.
  add_attention_test(emulated.portable.fp8 portable Fp8.*
    LABELS emulated ENVIRONMENT ${HEEDFUL_EMULATOR_ENVIRONMENT} HEEDFUL_EMULATOR_ARCH=86)
  add_attention_test(emulated.hopper.unlisted hopper LongKeys.*
    LABELS emulated slow ENVIRONMENT ${HEEDFUL_EMULATOR_ENVIRONMENT} HEEDFUL_EMULATOR_L2_KB=1)
endif()
