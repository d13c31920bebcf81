add_sources_together(cpu
  append.cpp backend.cpp backward.cpp blocks.cpp cell_flags.cpp chains.cpp decode.cpp forward.cpp fresh_pages.cpp
  instruction_set.cpp key_splits.cpp logits.cpp lookahead.cpp merge.cpp operands.cpp option_gradients.cpp padding.cpp
  score_bound.cpp segment_index.cpp visibility.cpp walk.cpp weights.cpp)
target_sources(heedful_objects PRIVATE team.cpp)

# Only these files get an instruction set's flags. They are optimised in every build type: unoptimised, they
# would export their own copies of shared inline functions, which the linker might pick for all callers.
# With sanitizers, -O2 takes twice as long to compile as -O1, and a vector's check is slow unless it is inline.
set(sanitized -O1 --param=asan-instrumentation-with-call-threshold=7000)
function(add_instruction_set name)
  target_sources(heedful_objects PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp TARGET_DIRECTORY heedful_objects
                              PROPERTIES COMPILE_OPTIONS "$<IF:$<CONFIG:Sanitized>,${sanitized},-O2>;-ffp-contract=fast;-fopenmp-simd;-fno-math-errno;-Wno-psabi;${ARGN}")
endfunction()

add_instruction_set(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
  add_instruction_set(amx ${avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
endif()

# Without OpenMP, each call starts its own threads.
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
target_link_libraries(heedful_objects PUBLIC Threads::Threads)
if(OpenMP_CXX_FOUND)
  target_link_libraries(heedful_objects PUBLIC ${OpenMP_CXX_LIBRARIES})
  separate_arguments(openmp_flags NATIVE_COMMAND "${OpenMP_CXX_FLAGS}")
  set_source_files_properties(team.cpp TARGET_DIRECTORY heedful_objects
                              PROPERTIES COMPILE_OPTIONS "${openmp_flags}"
                                         INCLUDE_DIRECTORIES "${OpenMP_CXX_INCLUDE_DIRS}")
endif()

set(functions captured_gradients.cpp evaluator.cpp interpreter.cpp mask_bounds.cpp operations.cpp program.cpp
              tensor_bounds.cpp tile_mask.cpp)
list(TRANSFORM functions PREPEND functions/)
target_sources(heedful_objects PRIVATE ${functions})
set_source_files_properties(${functions} TARGET_DIRECTORY heedful_objects
                            PROPERTIES COMPILE_OPTIONS "-fopenmp-simd;-fno-math-errno")

# Their loops over scores are left to the compiler's vectoriser.
set(derivatives hvp.cpp jvp.cpp tangents.cpp)
target_sources(heedful_objects PRIVATE ${derivatives})
set_source_files_properties(${derivatives} TARGET_DIRECTORY heedful_objects
                            PROPERTIES COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math")
