set(algorithms backend.cpp backward.cpp blocks.cpp chains.cpp decode.cpp forward.cpp instruction_set.cpp
               logits.cpp lookahead.cpp merge.cpp operands.cpp option_gradients.cpp padding.cpp team.cpp
               visibility.cpp weights.cpp)
target_sources(heedful_objects PRIVATE ${algorithms})

# Only these files get an instruction set's flags. They are optimised in every build type: unoptimised, they
# would export their own copies of shared inline functions, which the linker might pick for all callers.
function(add_instruction_set name)
  target_sources(heedful_objects PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp TARGET_DIRECTORY heedful_objects
                              PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast;-Wno-psabi;${ARGN}")
endfunction()

add_instruction_set(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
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
