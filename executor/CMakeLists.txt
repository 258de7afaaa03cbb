include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)
find_package(Threads REQUIRED)

# LibTorch's ProcessGroupGloo.hpp includes headers that LibTorch does not ship.
find_path(PPC_GLOO_INCLUDE_DIR gloo/algorithm.h REQUIRED)

ppc_library(executor
  src/autograd/autograd_nodes.cc
  src/autograd/random_streams.cc
  src/autograd/split_backward.cc
  src/faults/activity.cc
  src/faults/fault_board.cc
  src/faults/watchdog.cc
  src/faults/watched_store.cc
  src/gradients/accumulator.cc
  src/gradients/buffers.cc
  src/gradients/gradient_reduction.cc
  src/gradients/gradients.cc
  src/gradients/shard_set.cc
  src/gradients/stage_shards.cc
  src/groups/collectives.cc
  src/groups/groups.cc
  src/groups/rank_group.cc
  src/groups/handshake.cc
  src/groups/timeline.cc
  src/launch/launch.cc
  src/launch/local_ranks.cc
  src/launch/socket.cc
  src/layers/batch.cc
  src/layers/layer.cc
  src/layers/layer_calls.cc
  src/layers/missing_gradients.cc
  src/layers/stage.cc
  src/layers/tensor_check.cc
  src/step/digest.cc
  src/step/epilogue.cc
  src/step/executor.cc
  src/step/prologue.cc
  src/step/prologue_rows.cc
  src/step/step.cc
  src/step/symbol_rules.cc
  src/step/totals.cc
  src/step/worker.cc
  src/transport/c10d/c10d_transport.cc
  src/transport/default_transport.cc
  src/transport/shm/mailbox.cc
  src/transport/shm/shared_memory_transport.cc
)
target_include_directories(ppc_executor SYSTEM PRIVATE ${PPC_GLOO_INCLUDE_DIR})
target_link_libraries(ppc_executor PUBLIC ppc::schemas ppc::verifier ppc_torch Threads::Threads
                                   PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_precompile_headers(ppc_executor PRIVATE src/precompiled.h)
add_subdirectory(src/transport/nccl)
