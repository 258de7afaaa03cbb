include(embed.cmake)

# It is loaded into each of the job's processes, so it may need nothing but the C library.
add_library(ppc_hollow MODULE preload_accelerator.cc preload_allocator.cc preload_environment.cc)
set_target_properties(ppc_hollow PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-exceptions;-fasynchronous-unwind-tables;-fno-sanitize=all"
  LINK_OPTIONS "-nodefaultlibs;-fno-sanitize=all;-s;LINKER:-z,defs"
  LIBRARY_OUTPUT_DIRECTORY $<1:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(ppc_hollow PRIVATE ${CMAKE_DL_LIBS} c gcc)
ppc_warnings(ppc_hollow)

add_library(ppc_sandbox STATIC
  available_memory.cc
  sandbox.cc
  sandbox_environment.cc
  sandbox_host.cc
  sandbox_init.cc
  sandbox_layers.cc
  sandbox_root.cc
  sandbox_system.cc
  scratch.cc
)
target_include_directories(ppc_sandbox PUBLIC ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(ppc_sandbox PRIVATE ppc::schemas)
ppc_warnings(ppc_sandbox)

# What the job needs goes into the binary, so that its Python needs no package of ours.
set(recorder ${PROJECT_SOURCE_DIR}/python/recorder)
file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE ${recorder} ${recorder}/*.py)
file(GLOB programs CONFIGURE_DEPENDS LIST_DIRECTORIES false RELATIVE ${recorder}
     ${recorder}/_ppc_dry/bin/*)
list(APPEND names ${programs})
list(REMOVE_DUPLICATES names)
list(FILTER names EXCLUDE REGEX "(^|/)[.#]|~$")
set(files libppc_hollow.so ${CMAKE_CURRENT_BINARY_DIR}/libppc_hollow.so)
foreach(name IN LISTS names)
  list(APPEND files python/${name} ${recorder}/${name})
endforeach()
ppc_embed_scratch_files(ppc_sandbox ${files})
add_dependencies(ppc_sandbox ppc_hollow)

add_library(ppc_dry_run STATIC
  facts.cc
  hub.cc
  logs.cc
  meetings.cc
  overflow.cc
  pass.cc
  server.cc
  store.cc
  summary.cc
  verdict.cc
)
target_link_libraries(ppc_dry_run PUBLIC ppc_tools_common PRIVATE ppc_sandbox)
ppc_warnings(ppc_dry_run)
