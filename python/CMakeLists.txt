# The Python package: a library with the compiler and the verifier, which serves every Python and
# PyTorch, and an extension module with the executor, which serves one of each.
set(package ${CMAKE_CURRENT_BINARY_DIR}/ppc)
if(PPC_EXECUTOR)
  include(${PROJECT_SOURCE_DIR}/cmake/Python.cmake)
  if(NOT PPC_TORCH_PACKAGE)
    message(STATUS "Building without the Python package: it needs Python's headers and PyTorch")
    return()
  endif()
endif()

add_library(ppc_core SHARED core/entry.cc core/plans.cc core/records.cc)
set_target_properties(ppc_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}/lib)
target_include_directories(ppc_core INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ppc_core PRIVATE ppc::driver PUBLIC nlohmann_json::nlohmann_json)
# Our copies of inline Protobuf and fmt code must not be mixed up with those inside PyTorch.
target_link_options(ppc_core PRIVATE LINKER:-Bsymbolic-functions)
ppc_warnings(ppc_core)

# All that is installed.
add_custom_target(ppc_wheel DEPENDS ppc_core ppc)

set(torch_version "")
if(PPC_EXECUTOR)
  add_subdirectory(native)
  add_dependencies(ppc_wheel ppc_python ppc-run)
  # After the demo, people train their own scripts.
  add_dependencies(ppc_demo ppc_wheel)
  # The module takes these from the library, since Protobuf refuses a schema that is loaded twice.
  set_property(TARGET ppc_core PROPERTY LINK_LIBRARY_OVERRIDE WHOLE_ARCHIVE,ppc_schemas,ppc_verifier)

  file(STRINGS ${PPC_TORCH_PACKAGE}/version.py torch_version REGEX "^__version__")
  string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PPC_TORCH_PACKAGE}/version.py)
else()
  # So that a C++ runtime which is linked in stays apart from the one that PyTorch loads.
  target_link_options(ppc_core PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/core/exports.map)
endif()
file(CONFIGURE OUTPUT ${package}/build.txt CONTENT "${PROJECT_VERSION}\n${torch_version}\n")

if(SKBUILD)
  install(TARGETS ppc_core)
  install(FILES ${package}/build.txt DESTINATION .)
  if(PPC_EXECUTOR)
    install(TARGETS ppc_python DESTINATION .)
  endif()
  if(NOT PPC_PORTABLE)
    ppc_carry_libraries()
  endif()
  return()
endif()

# With links to the sources beside the module, this folder serves as PYTHONPATH.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     ppc/_[a-z]* ppc/__*.py ppc/py.typed ppc_launcher/*.py)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/ppc_launcher)
foreach(source ${sources})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)
