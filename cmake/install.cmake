# The install rules, and the archive that cpack makes of them.
if(NOT QUERN_INSTALL)
  return()
endif()

include(CMakePackageConfigHelpers)

set(quern_config_dir ${CMAKE_INSTALL_DATADIR}/cmake/quern)
set_target_properties(quern_data PROPERTIES EXPORT_NAME data)

install(DIRECTORY include/quern DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS quern_data EXPORT quern-targets)
if(NOT QUERN_DATA_ONLY)
  set_target_properties(quern_cpu PROPERTIES EXPORT_NAME cpu)
  install(TARGETS quern_cpu quern_metal EXPORT quern-targets)
endif()
install(EXPORT quern-targets NAMESPACE quern:: DESTINATION ${quern_config_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

write_basic_package_version_file(${PROJECT_BINARY_DIR}/quern-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(FILES cmake/quern-config.cmake cmake/compiled-target.cmake cmake/container-targets.cmake cmake/cuda-target.cmake
              cmake/serve-target.cmake cmake/tpu-target.cmake ${PROJECT_BINARY_DIR}/quern-config-version.cmake
        DESTINATION ${quern_config_dir})

if(TARGET quern)
  install(TARGETS quern OPTIONAL)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  if(NOT TARGET quern) # Headers alone suit any system.
    set(CPACK_PACKAGE_FILE_NAME quern-${PROJECT_VERSION})
  endif()
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES /[.]git/ ${PROJECT_SOURCE_DIR}/build/ ${PROJECT_SOURCE_DIR}/runs/ _cache/ /__pycache__/)
  include(CPack)
endif()
