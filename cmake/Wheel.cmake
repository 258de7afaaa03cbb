# Settings for a build by pip. The whole installation goes into the package's own folder.
include(${CMAKE_CURRENT_LIST_DIR}/Python.cmake)
if(NOT Python3_FOUND)
  message(FATAL_ERROR "Python's headers were not found. On Debian, install python3-dev.")
elseif(NOT PPC_TORCH_PACKAGE)
  message(FATAL_ERROR
    "ppc is built against the PyTorch that it will run with, and ${Python3_EXECUTABLE} has none. "
    "Install PyTorch first. With uv or `python -m build`, also turn build isolation off.")
endif()
set(PPC_TORCH_ROOT ${PPC_TORCH_PACKAGE} CACHE PATH "")

# conda's PyTorch lies in PREFIX/lib/python3.X/site-packages, and its libraries under PREFIX.
get_filename_component(torch_prefix ${PPC_TORCH_PACKAGE}/../../../.. ABSOLUTE)
if(EXISTS ${torch_prefix}/conda-meta)
  list(APPEND CMAKE_PREFIX_PATH ${torch_prefix})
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
