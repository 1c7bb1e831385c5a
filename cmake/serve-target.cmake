# Defines quern::serve, in the source tree or from an installed package, if cpp-httplib's header is found. The library's
# own CMake package is not used, since it would link OpenSSL and whatever else was at hand when it was built.

# Its minor versions are not compatible, and some systems split the header into a shared library.
function(quern_check_httplib result folder)
  file(STRINGS ${folder}/httplib.h marks REGEX "^#define CPPHTTPLIB_VERSION \"0[.]43[.]|^inline void Server::stop")
  list(LENGTH marks count)
  if(NOT count EQUAL 2)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# quern_add_serve_target(prefixes...)
function(quern_add_serve_target)
  if(TARGET quern::serve OR NOT TARGET quern::cpu)
    return()
  endif()
  find_path(QUERN_HTTPLIB_HEADERS httplib.h HINTS ${ARGN} PATH_SUFFIXES include VALIDATOR quern_check_httplib)
  if(QUERN_HTTPLIB_HEADERS)
    add_library(quern::serve INTERFACE IMPORTED GLOBAL)
    target_include_directories(quern::serve INTERFACE ${QUERN_HTTPLIB_HEADERS})
    target_link_libraries(quern::serve INTERFACE quern::cpu)
  endif()
endfunction()
