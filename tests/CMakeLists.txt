# quern_add_tests(NAME LIBRARY folders...): one program from the folders' *_test.cpp files.
function(quern_add_tests name library)
  list(TRANSFORM ARGN APPEND /*_test.cpp OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  quern_add_program(${name} SOURCES ${sources} LIBRARIES ${library} Catch2::Catch2WithMain Eigen3::Eigen)
  quern_use_runtime_of(${name} Catch2)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE QUERN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# quern_test_example(NAME PATTERN arguments...): it must succeed and print the pattern. ctest alone checks only one of those.
function(quern_test_example name pattern)
  add_test(NAME example-${name} COMMAND sh -c [[out=$("$@") && printf '%s' "$out" | grep -aE "$0"]] ${pattern}
                                        $<TARGET_FILE:${name}> ${ARGN})
endfunction()

quern_add_tests(data-tests quern::data core io text data fuzz)
target_sources(data-tests PRIVATE fuzz/targets.cpp fuzz/seeds.cpp fuzz/entry.cpp)
quern_add_tests(op-tests quern::cpu tensor backend testing)
quern_add_tests(training-tests quern::cpu nn optim models dist train infer)

if(QUERN_BUILD_EXAMPLES)
  quern_add_tests(program-tests quern::data program)
  target_compile_definitions(program-tests PRIVATE QUERN_PROGRAM="$<TARGET_FILE:quern>")
  add_dependencies(program-tests quern)

  add_test(NAME conformance COMMAND quern-conformance)
  add_test(NAME example-custom_op COMMAND custom_op)
  add_test(NAME example-custom_shards COMMAND custom_shards)
  quern_test_example(kernels "make 32$")
  quern_test_example(custom_model "a quern grinds corn into flour")
  quern_test_example(train_text "step 180: loss 0\\.[0-3]" ${PROJECT_SOURCE_DIR}/LICENSE model)
endif()

if(QUERN_BUILD_PARITY)
  file(GLOB drivers CONFIGURE_DEPENDS parity/*_driver.cpp)
  foreach(driver IN LISTS drivers)
    cmake_path(GET driver STEM name)
    quern_add_program(${name} SOURCES ${driver} LIBRARIES quern::cpu)
  endforeach()
endif()
