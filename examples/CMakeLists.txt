include(${PROJECT_SOURCE_DIR}/cmake/cli11.cmake)

# A library of its own, so that nothing else in the program is compiled with Arrow's headers.
add_library(quern_containers STATIC quern/containers.cpp)
target_link_libraries(quern_containers PRIVATE quern::compiled_data quern::compression)
quern_use_program_flags(quern_containers)

# Likewise for cpp-httplib's. It names no backend, so every preset builds the same file.
add_library(quern_listener STATIC quern/listener.cpp)
target_link_libraries(quern_listener PRIVATE quern::compiled quern::serve)
target_compile_options(quern_listener PRIVATE $<$<CONFIG:Release>:-O1>) # None of the arithmetic is here.
quern_use_program_flags(quern_listener)

file(GLOB program_sources CONFIGURE_DEPENDS quern/*.cpp)
list(FILTER program_sources EXCLUDE REGEX "/(containers|listener)[.]cpp$")
quern_add_program(quern SOURCES ${program_sources} LIBRARIES quern::compiled quern_containers quern_listener quern_cli11)
if(QUERN_ARROW)
  target_link_libraries(quern_containers PRIVATE quern::arrow)
  target_compile_definitions(quern_containers PRIVATE QUERN_ARROW)
  quern_use_runtime_of(quern Parquet)
endif()
quern_group_unedited(quern ${program_sources})
target_precompile_headers(quern PRIVATE <CLI/CLI.hpp> <quern/quern.hpp>)
target_compile_definitions(quern PRIVATE QUERN_VERSION="${PROJECT_VERSION}")

file(GLOB conformance_sources CONFIGURE_DEPENDS conformance/*.cpp)
quern_add_program(quern-conformance SOURCES ${conformance_sources} LIBRARIES quern::compiled quern_cli11)

foreach(example train_text kernels custom_op block_kernel custom_model custom_objective dropout_model custom_shards embed_chat)
  quern_add_program(${example} SOURCES ${example}.cpp LIBRARIES quern::compiled)
  quern_leave_unoptimised(${example})
endforeach()

# Learns the project's own code and manual, so that it needs no download. Naming the folders keeps generated tables
# out. The manual comes last, since the sample continues the end of the text.
set(demo_text nn models optim)
list(TRANSFORM demo_text PREPEND include/quern/)
add_custom_target(demo
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${PROJECT_BINARY_DIR}/demo
  COMMAND quern train --text ${demo_text} README.md docs/*.md --recipe fast --layers 2 --heads 4 --seq 128 --batch 16 --steps 400
          --precision auto --eval-every 50 --eval-tokens 16384 --sample-tokens 400 --out ${PROJECT_BINARY_DIR}/demo
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} USES_TERMINAL VERBATIM)
