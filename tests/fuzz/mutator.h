// Changes a request along its structure, so that it still parses.
#ifndef SHARDPLAN_TESTS_FUZZ_MUTATOR_H_
#define SHARDPLAN_TESTS_FUZZ_MUTATOR_H_

#include <google/protobuf/message.h>

#include "tests/fuzz/target.h"

namespace shardplan::fuzz {

// Makes one change. Values and messages may be copied from `donor`, which may
// be of any type.
void MutateMessage(google::protobuf::Message& request,
                   google::protobuf::Message& donor,
                   const Inspiration& inspiration);

}  // namespace shardplan::fuzz

#endif  // SHARDPLAN_TESTS_FUZZ_MUTATOR_H_
