# Finds Python, and sets PPC_TORCH_PACKAGE to the folder of its PyTorch, or to nothing.
find_package(Python3 3.11 QUIET COMPONENTS Interpreter Development.Module)
set(PPC_TORCH_PACKAGE "")
if(NOT Python3_FOUND)
  return()
endif()

if(PPC_TORCH_ROOT)
  if(EXISTS ${PPC_TORCH_ROOT}/version.py)
    set(PPC_TORCH_PACKAGE ${PPC_TORCH_ROOT})
  endif()
  return()
endif()

# pip isolates a build by hiding the installed packages behind these variables. The PyTorch to
# build against is the one that will run, so look past them.
set(locate "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
foreach(unhide "" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
  if(NOT PPC_TORCH_PACKAGE)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env ${unhide} ${Python3_EXECUTABLE} -c "${locate}"
                    OUTPUT_VARIABLE PPC_TORCH_PACKAGE OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endforeach()
