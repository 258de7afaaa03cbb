# Installs the CMake package, so that another project can find_package(ppc).
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ppc)
set(helpers ${CMAKE_CURRENT_LIST_DIR}/Dependencies.cmake)
if(PPC_EXECUTOR)
  include(${CMAKE_CURRENT_LIST_DIR}/TorchVersion.cmake)
  ppc_torch_version(built_torch_version)
  cmake_path(GET PPC_TORCH_CPU_LIBRARY PARENT_PATH built_torch_root)
  cmake_path(GET built_torch_root PARENT_PATH built_torch_root)
  list(APPEND helpers ${CMAKE_CURRENT_LIST_DIR}/Torch.cmake ${CMAKE_CURRENT_LIST_DIR}/Nccl.cmake
                      ${CMAKE_CURRENT_LIST_DIR}/TorchVersion.cmake)
endif()
set(built_with_nccl OFF)
if(TARGET ppc_nccl)
  set(built_with_nccl ON)
endif()

configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/ppcConfig.cmake.in
                              ${PROJECT_BINARY_DIR}/package/ppcConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/ppcConfigVersion.cmake
                                 COMPATIBILITY SameMinorVersion)
install(EXPORT ppcTargets NAMESPACE ppc:: DESTINATION ${package_dir})
install(FILES ${helpers} ${PROJECT_BINARY_DIR}/package/ppcConfig.cmake
              ${PROJECT_BINARY_DIR}/package/ppcConfigVersion.cmake
        DESTINATION ${package_dir})
