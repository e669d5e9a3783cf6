# Apart from the tests, so that it is optimised.
add_library(shardplan_exhaustive STATIC exhaustive.cc)
target_link_libraries(shardplan_exhaustive PUBLIC shardplan_graph)

shardplan_add_test(graph_test
  SOURCES model.cc optimality_test.cc planner_test.cc training_test.cc
  LIBRARIES shardplan_exhaustive)
