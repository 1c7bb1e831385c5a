# Holds the precompiled header, for which it needs the flags of the tests, and some source file.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(test-headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(test-headers PRIVATE quern::compiled quern::compression Catch2::Catch2 Eigen3::Eigen)
target_include_directories(test-headers PRIVATE .)
target_precompile_headers(test-headers PRIVATE support/tensors.hpp <quern/quern.hpp>)
quern_use_program_flags(test-headers)
quern_leave_unoptimised(test-headers)

# quern_add_tests(NAME folders...): one program from the folders' source files.
function(quern_add_tests name)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  list(FILTER sources EXCLUDE REGEX "/nccl_check[.]cpp$") # a program of its own
  quern_add_program(${name} SOURCES ${sources} LIBRARIES quern::compiled quern::compression Catch2::Catch2WithMain Eigen3::Eigen)
  quern_use_runtime_of(${name} Catch2)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE QUERN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  quern_leave_unoptimised(${name})
  quern_group_unedited(${name} ${sources})
  target_precompile_headers(${name} REUSE_FROM test-headers)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# quern_test_example(NAME PATTERN arguments...): it must succeed and print the pattern. ctest alone checks only one of those.
function(quern_test_example name pattern)
  add_test(NAME example-${name} COMMAND sh -c [[out=$("$@") && printf '%s' "$out" | grep -aE "$0"]] ${pattern}
                                        $<TARGET_FILE:${name}> ${ARGN})
endfunction()

quern_add_tests(data-tests core io text data fuzz)
quern_add_tests(op-tests tensor backend testing)
quern_add_tests(training-tests nn optim models dist train infer eval)

if(QUERN_BUILD_EXAMPLES)
  quern_add_tests(program-tests program)
  target_compile_definitions(program-tests PRIVATE QUERN_PROGRAM="$<TARGET_FILE:quern>")
  add_dependencies(program-tests quern)

  add_test(NAME conformance COMMAND quern-conformance)
  add_test(NAME example-custom_op COMMAND custom_op)
  add_test(NAME example-custom_shards COMMAND custom_shards)
  quern_test_example(kernels "make 32$")
  quern_test_example(custom_model "a quern grinds corn into flour")
  quern_test_example(custom_objective "a quern grinds corn$")
  quern_test_example(block_kernel "0\\.8323")
  quern_test_example(dropout_model "a quern grinds corn into flour")
  quern_test_example(train_text "step 180: loss 0\\.[0-3]" ${PROJECT_SOURCE_DIR}/LICENSE model)
endif()

if(QUERN_BUILD_PARITY)
  file(GLOB drivers CONFIGURE_DEPENDS parity/*_driver.cpp)
  foreach(driver IN LISTS drivers)
    cmake_path(GET driver STEM name)
    quern_add_program(${name} SOURCES ${driver} LIBRARIES quern::compiled)
    target_include_directories(${name} PRIVATE .)
  endforeach()
endif()
