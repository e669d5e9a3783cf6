add_library(shardplan_op_table STATIC rules/op_table.cc)
target_link_libraries(shardplan_op_table PUBLIC shardplan_rules)
add_executable(op_table EXCLUDE_FROM_ALL rules/op_table_main.cc)
target_link_libraries(op_table PRIVATE shardplan_op_table)
set_target_properties(op_table PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# These two are apart from the tests, so that they are optimised.
add_library(shardplan_table_problem STATIC solver/order.cc solver/table_problem.cc)
target_link_libraries(shardplan_table_problem PUBLIC shardplan_solver)
add_library(shardplan_exhaustive STATIC search/exhaustive.cc)
target_link_libraries(shardplan_exhaustive PUBLIC shardplan_search)

file(GLOB tests CONFIGURE_DEPENDS */*_test.cc support/*.cc)
shardplan_add_test(core_test
  SOURCES ${tests} reshard/exhaustive_reshard.cc
  LIBRARIES shardplan_exhaustive shardplan_job shardplan_op_table shardplan_table_problem)
target_compile_definitions(core_test PRIVATE
  SHARDPLAN_GOLDEN="${CMAKE_CURRENT_SOURCE_DIR}/golden"
  SHARDPLAN_OPS_PAGE="${PROJECT_SOURCE_DIR}/docs/reference/ops.md")
