# The recorder's sources go into the binary, so that `ppc record` needs nothing installed.
set(recorder_files "")
foreach(name sitecustomize.py _ppc_calls.py _ppc_hooks.py _ppc_log.py _ppc_patches.py
             _ppc_steps.py)
  set(path ${PROJECT_SOURCE_DIR}/python/recorder/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(APPEND recorder_files "    {\"${name}\", R\"python(${text})python\"},\n")
endforeach()
configure_file(recorder_files.cc.in recorder_files.cc @ONLY)

add_library(ppc_record STATIC ${CMAKE_CURRENT_BINARY_DIR}/recorder_files.cc supervise.cc)
target_include_directories(ppc_record PUBLIC ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(ppc_record PRIVATE ppc::schemas)
ppc_warnings(ppc_record)
