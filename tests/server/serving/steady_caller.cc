// Keeps four threads calling with the C++ client until standard input ends.
// Fails if any call did. steady_caller.py is its Python twin.
#include <atomic>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "client/cli/connect.h"
#include "client/cli/terminal.h"

ABSL_FLAG(size_t, request_bytes, 1, "about how long each request is");

namespace shardplan {
namespace {

absl::Status CallUntil(const std::atomic<bool>& stop, const Client& client) {
  v1::InferSpmdRequest request;
  request.set_op("relu");
  request.mutable_process_mesh()->add_shape(2);
  request.mutable_process_mesh()->add_dim_names(
      std::string(absl::GetFlag(FLAGS_request_bytes), 'x'));
  request.add_inputs()->add_shape(0);
  for (int64_t size = 1; !stop; ++size) {
    request.mutable_inputs(0)->set_shape(0, size);
    const auto answer = client.InferSpmd(request);
    if (!answer.ok()) return answer.status();
    if (answer->outputs(0).shape(0) != size) {
      return absl::InternalError("got the answer to another call");
    }
  }
  return absl::OkStatus();
}

absl::Status Run(const Client& client) {
  std::atomic<bool> stop = false;
  std::vector<absl::Status> outcomes(4);
  std::vector<std::jthread> threads;
  threads.reserve(outcomes.size());
  for (absl::Status& outcome : outcomes) {
    threads.emplace_back([&] { outcome = CallUntil(stop, client); });
  }
  std::cin.get();
  stop = true;
  threads.clear();
  absl::Status status;
  for (const absl::Status& outcome : outcomes) status.Update(outcome);
  return status;
}

}  // namespace
}  // namespace shardplan

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = shardplan::cli::WithClient(shardplan::Run);
  if (status.ok()) return 0;
  shardplan::cli::ReportError(status);
  return 1;
}
