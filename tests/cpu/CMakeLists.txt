add_executable(cpu_tests cpu_test.cpp functions_test.cpp operations_test.cpp)
target_link_libraries(cpu_tests PRIVATE attention_harness GTest::gtest_main)
add_test(NAME cpu COMMAND cpu_tests --gtest_brief=1)
set_tests_properties(cpu PROPERTIES TIMEOUT 600 ENVIRONMENT OMP_WAIT_POLICY=passive)

# If code built with AVX flags exported a function, the linker could give it to a processor that lacks them.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_test(NAME cpu.exports COMMAND sh -c [[symbols=$("$0" -AC "$@") && ! echo "$symbols" | grep ' [TW] ']]
    ${CMAKE_NM} "$<FILTER:$<TARGET_OBJECTS:heedful_objects>,INCLUDE,/isa/avx>" COMMAND_EXPAND_LISTS)
endif()

# What `make test-neon` has time for. qemu 7.2 itself fails when a forked child starts a thread.
if(CMAKE_CROSSCOMPILING_EMULATOR)
  add_test(NAME qemu.kernels COMMAND cpu_tests --gtest_brief=1 --gtest_filter=*/neon:InstructionSets.*)
  add_test(NAME qemu.attention COMMAND attention_tests --gtest_brief=1 --gtest_filter=Conventions.*:*Values.*:Draws/*)
  set_tests_properties(qemu.kernels qemu.attention PROPERTIES
                       ENVIRONMENT "OMP_WAIT_POLICY=passive;HEEDFUL_TEST_DRAWS=40")
endif()
