add_library(shardplan_op_table STATIC op_table.cc)
target_link_libraries(shardplan_op_table PUBLIC shardplan_rules)
add_executable(op_table EXCLUDE_FROM_ALL op_table_main.cc)
target_link_libraries(op_table PRIVATE shardplan_op_table)
set_target_properties(op_table PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

shardplan_add_test(core_test
  SOURCES
    cases.cc
    custom_rule_test.cc
    exhaustive_reshard.cc
    layer_test.cc
    layout_test.cc
    placement_test.cc
    pointwise_test.cc
    propagate_test.cc
    ranking_test.cc
    registry_test.cc
    reshard_test.cc
    shortest_path_test.cc
    strategies_test.cc
  LIBRARIES shardplan_inference shardplan_op_table)
target_compile_definitions(core_test PRIVATE SHARDPLAN_OPS_PAGE="${PROJECT_SOURCE_DIR}/docs/ops.md")
