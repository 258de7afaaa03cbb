# The transport needs no vendor header, so it is built, and tested on the double, everywhere.
target_sources(ppc_executor PRIVATE comm_set.cc comm_stream.cc nccl_communicator.cc nccl_transport.cc)

include(${PROJECT_SOURCE_DIR}/cmake/Nccl.cmake)
if(TARGET ppc_nccl)
  target_sources(ppc_executor PRIVATE cuda_api.cc)
  target_compile_definitions(ppc_executor PRIVATE PPC_WITH_NCCL)
  target_link_libraries(ppc_executor PRIVATE ppc_nccl)
endif()
