# Defines the imported target ppc_torch, from conda's LibTorch or from a PyPI wheel, and sets
# PPC_TORCH_HAS_CUDA. TorchConfig.cmake is not used: a CUDA build's needs nvcc, and we have no kernels.
if(TARGET ppc_torch)
  return()
endif()

set(PPC_TORCH_ROOT "" CACHE PATH "The folder that holds LibTorch's include/ and lib/")
set(torch_hints ${PPC_TORCH_ROOT})
if(NOT PPC_TORCH_ROOT)
  find_package(Python3 QUIET COMPONENTS Interpreter)
  if(Python3_FOUND)
    execute_process(
      COMMAND ${Python3_EXECUTABLE} -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE torch_hints OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endif()

find_path(PPC_TORCH_INCLUDE_DIR torch/custom_class.h HINTS ${torch_hints} PATH_SUFFIXES include)
find_library(PPC_TORCH_CPU_LIBRARY torch_cpu HINTS ${torch_hints} PATH_SUFFIXES lib)
if(NOT PPC_TORCH_INCLUDE_DIR OR NOT PPC_TORCH_CPU_LIBRARY)
  message(FATAL_ERROR "LibTorch was not found. Install PyTorch, set PPC_TORCH_ROOT, "
                      "or build without the executor: -DPPC_EXECUTOR=OFF")
endif()
file(REAL_PATH ${PPC_TORCH_CPU_LIBRARY} torch_cpu_library)
cmake_path(GET torch_cpu_library PARENT_PATH PPC_TORCH_LIBRARY_DIR)

# A wheel's include folder also holds its own fmt and Protobuf, which must not hide ours.
set(torch_include_dir ${CMAKE_BINARY_DIR}/torch-include)
file(MAKE_DIRECTORY ${torch_include_dir})
foreach(folder ATen c10 caffe2 torch)
  file(CREATE_LINK ${PPC_TORCH_INCLUDE_DIR}/${folder} ${torch_include_dir}/${folder} SYMBOLIC)
endforeach()

add_library(ppc_torch INTERFACE IMPORTED GLOBAL)
target_include_directories(ppc_torch INTERFACE ${torch_include_dir}
                                               ${torch_include_dir}/torch/csrc/api/include)
target_compile_definitions(ppc_torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(ppc_torch INTERFACE ${torch_cpu_library} ${PPC_TORCH_LIBRARY_DIR}/libc10.so)

set(PPC_TORCH_HAS_CUDA OFF)
if(EXISTS ${PPC_TORCH_LIBRARY_DIR}/libtorch_cuda.so)
  set(PPC_TORCH_HAS_CUDA ON)
  # Nothing names its symbols: it registers the CUDA kernels and streams when it is loaded.
  set(CMAKE_CXX_LINK_LIBRARY_USING_ppc_keep
      "LINKER:--push-state,--no-as-needed" "<LINK_ITEM>" "LINKER:--pop-state" CACHE INTERNAL "")
  set(CMAKE_CXX_LINK_LIBRARY_USING_ppc_keep_SUPPORTED TRUE CACHE INTERNAL "")
  target_link_libraries(ppc_torch INTERFACE
    "$<LINK_LIBRARY:ppc_keep,${PPC_TORCH_LIBRARY_DIR}/libtorch_cuda.so>"
    ${PPC_TORCH_LIBRARY_DIR}/libc10_cuda.so)
endif()
