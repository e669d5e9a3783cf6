// Sends a model to the server op by op, and records where its tensors live.
#ifndef SHARDPLAN_CLIENT_DEMO_TRACER_H_
#define SHARDPLAN_CLIENT_DEMO_TRACER_H_

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "client/cli/terminal.h"
#include "client/demo/llama.h"
#include "shardplan/client.h"

namespace shardplan::demo {

class Tracer {
 public:
  Tracer(Client client, v1::ProcessMesh mesh)
      : client_(std::move(client)), mesh_(std::move(mesh)) {}

  absl::Status Run(const Operation& operation);

  // A row per tensor and per move, then a summary of obligations and moves.
  std::string Report() const;

 private:
  absl::Status Apply(const Operation& operation);

  // Makes `tensor` the current placement of `name`, and adds its row.
  absl::Status Record(const std::string& name, const v1::TensorSpec& tensor,
                      const std::string& origin);

  Client client_;
  v1::ProcessMesh mesh_;
  std::map<std::string, v1::TensorSpec> tensors_;
  cli::Table rows_ = {
      {"tensor", "global shape", "placement", "local shape", "from"}};
  // The tensors that cause each obligation or move, by its description.
  std::map<std::string, std::vector<std::string>> obligations_;
  std::map<std::string, std::vector<std::string>> moves_;
};

}  // namespace shardplan::demo

#endif  // SHARDPLAN_CLIENT_DEMO_TRACER_H_
