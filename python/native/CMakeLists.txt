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
  calls.cc
  channel.cc
  executor.cc
  interrupt.cc
  module.cc
  torch_bridge.cc
  transport.cc
)
set_target_properties(ppc_python PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY ${package}
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(ppc_python SYSTEM PRIVATE ${pybind11_headers})
# The library comes first, so that nothing is taken from the archives that it holds.
target_link_libraries(ppc_python PRIVATE ppc_core ppc::executor ${PPC_TORCH_PYTHON_LIBRARY})
target_link_options(ppc_python PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions)
ppc_warnings(ppc_python)
