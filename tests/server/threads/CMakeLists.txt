# "./dev test tsan" runs this. ThreadSanitizer misreads Debian's gRPC and Protobuf, so it must not
# link them.
shardplan_add_test(threads_test
  SOURCES capacity_test.cc shared_core_test.cc shared_searches_test.cc upload_queue_test.cc
          ../../core/support/cases.cc ../../core/support/model.cc
  LIBRARIES shardplan_capacity shardplan_search)
