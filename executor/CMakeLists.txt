include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)
find_package(Threads REQUIRED)

ppc_library(executor
  src/default_transport.cc
)
target_link_libraries(ppc_executor PUBLIC ppc::schemas ppc_torch Threads::Threads)
target_precompile_headers(ppc_executor PRIVATE src/precompiled.h)
