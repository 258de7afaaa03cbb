include(${PROJECT_SOURCE_DIR}/cmake/Python.cmake)
if(NOT PPC_TORCH_PACKAGE)
  message(STATUS "Building without the Python package: it needs Python's headers and PyTorch")
  return()
endif()
cmake_path(GET PPC_TORCH_CPU_LIBRARY PARENT_PATH torch_library_dir)
find_library(PPC_TORCH_PYTHON_LIBRARY torch_python REQUIRED NO_DEFAULT_PATH
             PATHS ${PPC_TORCH_PACKAGE}/lib ${torch_library_dir})

# PyTorch's headers include pybind11. A wheel brings the copy that it was built with; conda's
# PyTorch depends on the package.
find_path(PPC_PYBIND11_INCLUDE_DIR pybind11/pybind11.h REQUIRED HINTS ${PPC_TORCH_INCLUDE_DIR})
set(pybind11_headers ${CMAKE_CURRENT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${pybind11_headers})
file(CREATE_LINK ${PPC_PYBIND11_INCLUDE_DIR}/pybind11 ${pybind11_headers}/pybind11 SYMBOLIC)

Python3_add_library(ppc_python MODULE WITH_SOABI
  native/calls.cc
  native/channel.cc
  native/executor.cc
  native/interrupt.cc
  native/module.cc
  native/plans.cc
  native/torch_bridge.cc
  native/transport.cc
  native/types.cc
)
set_target_properties(ppc_python PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/ppc
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(ppc_python SYSTEM PRIVATE ${pybind11_headers})
target_link_libraries(ppc_python PRIVATE ppc::driver ppc::executor ${PPC_TORCH_PYTHON_LIBRARY})
# Our copies of inline Protobuf and fmt code must not be mixed up with those inside PyTorch.
target_link_options(ppc_python PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions)
ppc_warnings(ppc_python)

file(STRINGS ${PPC_TORCH_PACKAGE}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PPC_TORCH_PACKAGE}/version.py)
set(build_record ${CMAKE_CURRENT_BINARY_DIR}/ppc_launcher/build.txt)
file(CONFIGURE OUTPUT ${build_record} CONTENT "${PROJECT_VERSION}\n${torch_version}\n")

# All that is installed.
add_custom_target(ppc_wheel DEPENDS ppc_python ppc ppc-run)

if(SKBUILD)
  install(TARGETS ppc_python DESTINATION ${SKBUILD_PLATLIB_DIR}/ppc)
  install(FILES ${build_record} DESTINATION ${SKBUILD_PLATLIB_DIR}/ppc_launcher)
  return()
endif()

# With links to the sources beside the module, this folder serves as PYTHONPATH.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ppc/_[a-z]* ppc*/__*.py ppc/py.typed)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/ppc)
foreach(source ${sources})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${CMAKE_CURRENT_BINARY_DIR}/ppc/bin SYMBOLIC)
