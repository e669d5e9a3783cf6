# One target per folder. Each uses only abseil and those above it.
function(shardplan_core_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_library(shardplan_${folder} STATIC ${sources})
  target_include_directories(shardplan_${folder} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(shardplan_${folder} PUBLIC ${ARGN})
endfunction()

shardplan_core_library(base absl::status absl::statusor absl::strings)
shardplan_core_library(placement shardplan_base absl::flat_hash_map absl::inlined_vector absl::span)
shardplan_core_library(rules shardplan_placement absl::int128)
shardplan_core_library(reshard shardplan_placement absl::function_ref absl::int128)
shardplan_core_library(inference shardplan_rules shardplan_reshard absl::node_hash_map absl::str_format)
shardplan_core_library(solver absl::flat_hash_map absl::inlined_vector absl::span absl::statusor)
shardplan_core_library(graph shardplan_inference shardplan_solver)

# The search's loops must be vectorised, and must round alike on every processor.
set_source_files_properties(solver/matrix.cc solver/relaxation.cc graph/tensor_term.cc
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
target_compile_options(shardplan_solver PUBLIC -ffp-contract=off)

# GCC takes InlinedVector's copying of its spare capacity for a read of uninitialised memory.
target_compile_options(shardplan_base PUBLIC
  $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
