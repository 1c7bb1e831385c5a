# Gets cpp-httplib for the program and the tests, as dependencies.cmake gets the other libraries.
include(${CMAKE_CURRENT_LIST_DIR}/serve-target.cmake)

quern_add_serve_target(${quern_conda_prefix})
if(TARGET quern::serve OR NOT (QUERN_BUILD_EXAMPLES OR QUERN_BUILD_TESTS))
  return()
endif()

quern_conda_install(${quern_conda_prefix} cpp-httplib=0.43)
quern_add_serve_target(${quern_conda_prefix})
if(NOT TARGET quern::serve)
  message(STATUS "Fetching the source of cpp-httplib")
  include(FetchContent)
  FetchContent_Declare(httplib GIT_REPOSITORY https://github.com/yhirose/cpp-httplib.git GIT_TAG v0.43.2 GIT_SHALLOW ON
                       SOURCE_SUBDIR no-build-files)
  FetchContent_MakeAvailable(httplib)
  set(QUERN_HTTPLIB_HEADERS ${httplib_SOURCE_DIR} CACHE PATH "The folder of httplib.h" FORCE)
  quern_add_serve_target()
endif()
