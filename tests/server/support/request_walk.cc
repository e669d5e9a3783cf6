#include "tests/server/support/request_walk.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace shardplan {
namespace {

using Attr = v1::ListRulesResponse::Attr;

constexpr int kMaxRank = 32;

// What follows the first `marker` in `text`, or nothing.
absl::string_view After(absl::string_view text, absl::string_view marker) {
  const size_t start = text.find(marker);
  return start == text.npos ? "" : text.substr(start + marker.size());
}

// The integers in `text`, up to its first closing bracket.
std::vector<int64_t> Integers(absl::string_view text) {
  std::vector<int64_t> integers;
  for (const absl::string_view word :
       absl::StrSplit(text.substr(0, text.find(']')), absl::ByAnyChar("[, "))) {
    int64_t integer = 0;
    if (absl::SimpleAtoi(word, &integer)) integers.push_back(integer);
  }
  return integers;
}

}  // namespace

RequestWalk::RequestWalk(v1::ListRulesResponse::Rule rule, uint64_t seed,
                         const std::optional<v1::CustomRule>& custom)
    : rule_(std::move(rule)), random_(seed) {
  request_.set_op(rule_.op());
  if (custom.has_value()) *request_.add_custom_rules() = *custom;
  Restart();
  DrawMeshAndPlacements();
}

void RequestWalk::Step(const v1::BatchInferSpmdResponse::Result& result) {
  if (result.has_response()) {
    accepted_ = request_;
    answer_ = result.response();
    refusals_in_a_row_ = 0;
    OneIn(40) ? Restart() : Mutate();
  } else if (++refusals_in_a_row_ < (accepted_ ? 6 : 16)) {
    Repair(result.error().message());
  } else {
    Backtrack();
  }
  DrawMeshAndPlacements();
}

void RequestWalk::Backtrack() {
  refusals_in_a_row_ = 0;
  if (!accepted_.has_value()) return Restart();
  request_ = *accepted_;
  Mutate();
}

int64_t RequestWalk::DrawSize(bool wild) {
  if (!wild) return Pick({1, 2, 2, 4, 4, 4});
  constexpr int64_t kOne = 1;
  return Pick<int64_t>({0, 0, -1, -1, 1, 3, 6, 7, 4097, (kOne << 31) - 1,
                        kOne << 31, (kOne << 32) + 1, kOne << 55, kOne << 60,
                        kOne << 61, (kOne << 62) - 1, kOne << 62});
}

double RequestWalk::DrawInteger(bool wild) {
  if (!wild) return Pick({0, 0, 1, 1, 1, 2, 2, 4, -1});
  if (OneIn(3)) return Below(13) - 6;
  // 2^63 saturates to an end of the int64 range.
  return Pick({1, -1}) *
         Pick<double>({31, 32, 33, 64, 4097, 0x1p31 - 1, 0x1p31, 0x1p32,
                       0x1p32 + 1, 0x1p61, 0x1p62, 0x1p63 - 1024, 0x1p63});
}

void RequestWalk::DrawShape(int rank, v1::TensorSpec& tensor) {
  tensor.clear_absent();
  tensor.clear_shape();
  // Equal sizes satisfy many rules.
  const bool equal = OneIn(2);
  const int64_t size = DrawSize(/*wild=*/false);
  for (int dim = 0; dim < rank; ++dim) {
    tensor.add_shape(equal ? size : DrawSize(/*wild=*/false));
  }
}

void RequestWalk::DrawAttr(const Attr& attr, bool wild) {
  auto& value = (*request_.mutable_attrs()->mutable_fields())[attr.name()];
  if (attr.has_default_value() && !wild && OneIn(2)) {
    value = attr.default_value();
  } else if (attr.type() == "bool") {
    value.set_bool_value(OneIn(2));
  } else if (attr.type() == "int") {
    value.set_number_value(DrawInteger(wild));
  } else if (attr.type() == "float") {
    value.set_number_value(wild
                               ? Pick({0.0, 1.0, -1.0, 1e308, 5e-324,
                                       std::numeric_limits<double>::infinity()})
                               : 0.5);
  } else if (attr.type() == "dtype") {
    value.set_string_value(Pick({"float16", "int32", "int64", "bool"}));
  } else if (attr.name() == "equation") {
    value.set_string_value(Pick({"ij,jk->ik", "ii", "ij->", "...i,...i->...",
                                 "i,i", "...", ",", "iij,k->kj", "a..."}));
  } else if (attr.type() == "str") {
    // If the attribute has choices, the refusal will list them.
    value.set_string_value("?");
  } else if (auto& list = *value.mutable_list_value();
             wild && list.values_size() > 0 && !OneIn(4)) {
    list.mutable_values(Below(list.values_size()))
        ->set_number_value(DrawInteger(wild));
  } else {
    const int rank =
        request_.inputs().empty() ? 0 : request_.inputs(0).shape_size();
    const int length = Pick({1, 1, 2, rank, rank, 2 * rank, Below(7),
                             wild ? kMaxRank + Below(3) - 1 : 1});
    const bool counts_up = OneIn(3);  // Makes distinct axes.
    list.clear_values();
    for (int i = 0; i < length; ++i) {
      list.add_values()->set_number_value(
          counts_up ? i : DrawInteger(wild && OneIn(2)));
    }
  }
}

void RequestWalk::DrawAnyAttr(bool wild) {
  if (rule_.attrs().empty()) return;
  DrawAttr(rule_.attrs(Below(rule_.attrs_size())), wild);
}

void RequestWalk::Restart() {
  request_.clear_inputs();
  request_.clear_outputs();
  request_.clear_attrs();
  request_.clear_direction();
  const int rank = Pick({1, 2, 2, 3, 4, 4, 5});
  for (const auto& operand : rule_.inputs()) {
    for (int n = operand.is_list() ? 1 + Below(2) : 1; n > 0; --n) {
      v1::TensorSpec& tensor = *request_.add_inputs();
      if (operand.is_optional() && OneIn(2)) {
        tensor.set_absent(true);
      } else {
        DrawShape(rank, tensor);
      }
    }
  }
  for (const Attr& attr : rule_.attrs()) {
    if (!attr.has_default_value()) DrawAttr(attr, /*wild=*/false);
  }
}

void RequestWalk::MutateTensor(v1::TensorSpec& tensor) {
  const int choice = Below(10);
  if (choice == 0) {
    tensor.Clear();
    tensor.set_absent(true);
  } else if (choice == 1) {
    tensor.set_dtype(Pick({"bool", "int32", "bfloat16", "complex64"}));
  } else if (choice == 2) {
    const int rank = Pick({kMaxRank - 1, kMaxRank});
    tensor.clear_absent();
    while (tensor.shape_size() < rank) tensor.add_shape(Pick({1, 1, 2}));
  } else if (choice <= 4 || tensor.shape().empty()) {
    DrawShape(Below(6), tensor);
  } else {
    // The other sizes must sometimes make room for a huge one.
    auto& shape = *tensor.mutable_shape();
    if (OneIn(4)) std::fill(shape.begin(), shape.end(), 1);
    shape[Below(shape.size())] = DrawSize(/*wild=*/true);
  }
}

void RequestWalk::Mutate() {
  auto& inputs = *request_.mutable_inputs();
  auto& outputs = *request_.mutable_outputs();
  outputs.Clear();
  request_.clear_direction();
  const int choice = Below(12);
  if (choice <= 1 || inputs.empty()) {
    outputs = answer_.outputs();
    request_.set_direction(v1::InferSpmdRequest::REVERSE);
    if (choice == 1 && !outputs.empty()) {
      MutateTensor(outputs[Below(outputs.size())]);
    }
  } else if (choice == 2) {
    OneIn(2) ? inputs.RemoveLast()
             : inputs.Add(v1::TensorSpec(inputs[Below(inputs.size())]));
  } else if (choice <= 6 && !rule_.attrs().empty()) {
    DrawAnyAttr(/*wild=*/true);
  } else if (choice <= 8) {
    // One size changes wherever it occurs, so the operands may still agree.
    const int64_t from = DrawSize(/*wild=*/false);
    const int64_t to = DrawSize(/*wild=*/true);
    for (v1::TensorSpec& tensor : inputs) {
      auto& shape = *tensor.mutable_shape();
      std::replace(shape.begin(), shape.end(), from, to);
    }
  } else {
    MutateTensor(inputs[Below(inputs.size())]);
  }
}

void RequestWalk::RepairShape(absl::string_view need, v1::TensorSpec& tensor) {
  const std::vector<int64_t> numbers = Integers(need);
  if (absl::StrContains(need, '[')) {
    const std::vector<int64_t> shape = Integers(After(need, "["));
    tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  } else if (absl::StartsWith(need, "rank ") && !numbers.empty()) {
    DrawShape(static_cast<int>(numbers[Below(numbers.size())]), tensor);
  } else if (OneIn(3)) {
    DrawAnyAttr(/*wild=*/false);
  } else {
    auto& inputs = *request_.mutable_inputs();
    v1::TensorSpec& changed = OneIn(2) ? tensor : inputs[Below(inputs.size())];
    DrawShape(OneIn(2) ? changed.shape_size() : Below(5), changed);
  }
}

void RequestWalk::Repair(absl::string_view error) {
  absl::string_view field = error.substr(0, error.find(':'));
  const absl::string_view need = After(error, " needs ");
  if (absl::ConsumePrefix(&field, "attrs.")) {
    if (const auto choices = After(need, "one of "); !choices.empty()) {
      const std::vector<std::string> texts = absl::StrSplit(choices, ", ");
      (*request_.mutable_attrs()->mutable_fields())[std::string(field)]
          .set_string_value(texts[Below(texts.size())]);
      return;
    }
    for (const Attr& attr : rule_.attrs()) {
      if (attr.name() == field) DrawAttr(attr, /*wild=*/false);
    }
    if (OneIn(4)) DrawAnyAttr(/*wild=*/false);
    return;
  }
  if (field == "outputs" && request_.outputs().empty()) {
    *request_.mutable_outputs() = request_.inputs();
    return;
  }
  auto& tensors = absl::StartsWith(field, "outputs")
                      ? *request_.mutable_outputs()
                      : *request_.mutable_inputs();
  const std::vector<int64_t> index = Integers(field);
  if (!index.empty() && index[0] < tensors.size() &&
      !request_.inputs().empty()) {
    RepairShape(need, tensors[static_cast<int>(index[0])]);
  } else {
    Backtrack();
  }
}

void RequestWalk::DrawPlacement(v1::TensorSpec& tensor) {
  using Partial = v1::TensorDistAttr::Partial;
  tensor.clear_dist_attr();
  if (tensor.absent()) return;
  v1::TensorDistAttr& placement = *tensor.mutable_dist_attr();
  const int rank = tensor.shape_size();
  for (int dim = 0; dim < rank; ++dim) placement.add_multi_dims_mapping();
  const Partial::Reduce kind =
      tensor.dtype() == "bool" ? Pick({Partial::ANY, Partial::ALL})
      : tensor.dtype().empty() && OneIn(4)
          ? Partial::AVG
          : Pick({Partial::SUM, Partial::SUM, Partial::MAX, Partial::PROD});
  const int mesh_rank = request_.process_mesh().shape_size();
  const int first = Below(mesh_rank);
  for (int i = 0; i < mesh_rank; ++i) {
    const int mesh_dim = (first + i) % mesh_rank;
    if (rank > 0 && OneIn(2)) {
      placement.mutable_multi_dims_mapping(Below(rank))
          ->add_mesh_dims(mesh_dim);
    } else if (OneIn(2)) {
      Partial& partial = *placement.add_partial();
      partial.set_mesh_dim(mesh_dim);
      partial.set_reduce(kind);
    }
  }
}

void RequestWalk::DrawMeshAndPlacements() {
  const auto shape =
      Pick<std::vector<int64_t>>({{2},
                                  {2, 2},
                                  {2, 3},
                                  {1, 4, 2},
                                  {1 << 20},
                                  {1024, 1024},
                                  {2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2}});
  request_.mutable_process_mesh()->mutable_shape()->Assign(shape.begin(),
                                                           shape.end());
  for (auto& tensor : *request_.mutable_inputs()) DrawPlacement(tensor);
  for (auto& tensor : *request_.mutable_outputs()) DrawPlacement(tensor);
}

v1::PlanGraphRequest AsTrainingStep(const v1::InferSpmdRequest& call,
                                    const v1::InferSpmdResponse& answer) {
  v1::PlanGraphRequest request;
  *request.mutable_process_mesh() = call.process_mesh();
  *request.mutable_custom_rules() = call.custom_rules();
  v1::Graph::Node& node = *request.mutable_graph()->add_nodes();
  node.set_op(call.op());
  *node.mutable_attrs() = call.attrs();
  *node.mutable_output_specs() = call.outputs();
  for (const v1::TensorSpec& tensor : call.inputs()) {
    std::string& name = *node.add_inputs();
    if (tensor.absent()) continue;
    name = absl::StrCat("in", node.inputs_size());
    v1::Graph::Input& input = *request.mutable_graph()->add_inputs();
    input.set_name(name);
    input.set_parameter(true);
    *input.mutable_tensor() = tensor;
    if (!tensor.dist_attr().partial().empty())
      input.mutable_tensor()->clear_dist_attr();
  }
  for (const v1::TensorSpec& tensor : answer.outputs()) {
    node.add_outputs(
        tensor.absent() ? "" : absl::StrCat("out", node.outputs_size()));
  }
  v1::Graph::Node& sum = *request.mutable_graph()->add_nodes();
  sum.set_op("sum");
  sum.add_inputs("out0");
  sum.add_outputs("loss");
  request.mutable_graph()->add_outputs()->set_name("loss");
  request.mutable_training()->set_loss("loss");
  return request;
}

}  // namespace shardplan
