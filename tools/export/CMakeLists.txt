# The pages' parts are compiled in, as raw string literals.
foreach(name page.css page.js layouts.html layouts.js timeline.html timeline_view.js
             timeline_rows.js timeline_memory.js timeline.js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name})
  file(READ ${name} content)
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"ppc(@content@)ppc\"\n" @ONLY)
endforeach()

add_library(ppc_export STATIC layouts_page.cc page.cc perfetto.cc timeline_page.cc)
target_include_directories(ppc_export PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(ppc_export PUBLIC ppc_tools_common ppc::compiler ppc::verifier)
ppc_warnings(ppc_export)
