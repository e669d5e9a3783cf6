// Writes small graphs in a line per node, and plans them.
#ifndef SHARDPLAN_TESTS_CORE_SUPPORT_MODEL_H_
#define SHARDPLAN_TESTS_CORE_SUPPORT_MODEL_H_

#include <string>
#include <vector>

#include "core/program/program.h"
#include "core/search/planner.h"

namespace shardplan {

// Per tensor dim, the mesh dims that cut it; and those with a partial sum.
DistAttr Placed(const std::vector<std::vector<int>>& cuts,
                const std::vector<int>& summed = {});

struct Model {
  Model& Input(const std::string& name, const Shape& shape,
               DType dtype = DType::kFloat32);
  Model& Parameter(const std::string& name, const Shape& shape);
  // These two apply to the latest input.
  Model& At(const DistAttr& dist_attr);
  Model& Frozen();

  // Such as "a, b = split_with_num(x)". "_" is an empty name.
  Model& Node(absl::string_view line, std::vector<Attr> attrs = {});
  Model& In(const std::string& scope);  // Of the latest node.
  Model& Output(const std::string& name);
  Model& Output(const std::string& name, const DistAttr& dist_attr);
  Model& Pin(const std::string& name, const DistAttr& dist_attr,
             MeshDimSet open = {});
  // Adds "loss", the sum of `name`, and trains on it.
  Model& TrainOn(const std::string& name);

  ProcessMesh Mesh() const { return *ProcessMesh::Create(mesh); }
  // With `allowed`, the program lasts only until the next call.
  Program Check() const;
  absl::StatusOr<Plan> Try() const;

  Shape mesh = {2};
  // Compute is slow and links are quick, so that plans cut.
  ClusterSpec cluster = {.flops_per_second = 1e3,
                         .memory_bytes_per_second = 1e3};
  GraphQuery query = {.relative_gap = 0};
  std::vector<CustomRuleText> custom_rules;
  ObligationSet allowed;  // As for RuleBook::Allow.
  Stop stop;
};

// A line per node, as Model::Node takes it.
std::vector<std::string> Lines(const Plan& plan, size_t first = 0);

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_SUPPORT_MODEL_H_
