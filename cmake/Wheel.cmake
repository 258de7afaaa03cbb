# Settings for a build by pip. The whole installation goes into the package's own folder.

# From ppc/, ppc/bin/ and ppc/lib/ to the libraries that the wheel carries.
set(CMAKE_INSTALL_RPATH $ORIGIN/lib $ORIGIN/../lib)

# Copies Protobuf, Z3 and fmt into the wheel. They keep their names, unlike under auditwheel, so a
# process has one copy even where PyTorch loads the same library, as conda's does.
function(ppc_carry_libraries)
  # CMake reads no search path that begins with its own padding, as it would under conda's compiler.
  set_property(TARGET ppc_core PROPERTY BUILD_RPATH $ORIGIN)
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES
         LIBRARIES $<TARGET_FILE:ppc_core>
         RESOLVED_DEPENDENCIES_VAR libraries
         PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+|z)\\.so")
    foreach(library IN LISTS libraries)
      cmake_path(GET library FILENAME name)
      file(REAL_PATH ${library} library)
      file(INSTALL ${library} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name})
    endforeach()
  ]])
endfunction()

# Those of the carried libraries, for a wheel that is passed on.
if(PPC_LICENCES)
  install(DIRECTORY ${PPC_LICENCES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
endif()

if(NOT PPC_EXECUTOR)
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/Python.cmake)
if(NOT Python3_FOUND)
  message(FATAL_ERROR "Python 3.11 or newer was not found, with its headers. On Debian, install "
                      "python3-dev.")
elseif(NOT PPC_TORCH_PACKAGE)
  message(FATAL_ERROR
    "ppc's executor is built against the PyTorch that it will run with, and ${Python3_EXECUTABLE} "
    "has none. Install PyTorch first. With uv or `python -m build`, also turn build isolation "
    "off. For all but training, `tools/dev wheel` makes a wheel that needs no PyTorch; or pass "
    "-Ccmake.define.PPC_EXECUTOR=OFF to pip.")
endif()
set(PPC_TORCH_ROOT ${PPC_TORCH_PACKAGE} CACHE PATH "")

# conda's PyTorch lies in PREFIX/lib/python3.X/site-packages, and its libraries under PREFIX.
get_filename_component(torch_prefix ${PPC_TORCH_PACKAGE}/../../../.. ABSOLUTE)
if(EXISTS ${torch_prefix}/conda-meta)
  list(APPEND CMAKE_PREFIX_PATH ${torch_prefix})
  list(APPEND CMAKE_INSTALL_RPATH $ORIGIN/../../../..)
endif()
if(DEFINED ENV{PPC_GLOO_INCLUDE_DIR})
  set(PPC_GLOO_INCLUDE_DIR $ENV{PPC_GLOO_INCLUDE_DIR} CACHE PATH "")
endif()

# From ppc/ and ppc/bin/ to the libraries of neighbouring wheels, wherever this one is installed.
foreach(site_packages $ORIGIN/.. $ORIGIN/../..)
  foreach(wheel torch nvidia/nccl nvidia/cu13 nvidia/cuda_runtime)
    if(EXISTS ${PPC_TORCH_PACKAGE}/../${wheel}/lib)
      list(APPEND CMAKE_INSTALL_RPATH ${site_packages}/${wheel}/lib)
    endif()
  endforeach()
endforeach()
