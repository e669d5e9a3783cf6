#include "server/codec/graph.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/codec/attrs.h"
#include "server/codec/inference.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"
#include "server/constants/limits.h"

namespace shardplan::server {
namespace {

constexpr auto kExhausted = absl::StatusCode::kResourceExhausted;

bool IsGraph(const WireField& field) {
  return field.number == v1::PlanGraphRequest::kGraphFieldNumber &&
         field.payload.has_value();
}

// Visits the fields of a serialized request's graph. As when parsing, a second
// graph adds to the first.
absl::Status ForEachPiece(
    absl::string_view bytes,
    absl::FunctionRef<absl::Status(const WireField&)> visit) {
  return ForEachField<v1::PlanGraphRequest>(bytes, [&](const WireField& field) {
    return IsGraph(field) ? ForEachField<v1::Graph>(*field.payload, visit)
                          : absl::OkStatus();
  });
}

// Reads a graph's inputs, nodes, outputs and pins, one at a time.
class GraphDecoder {
 public:
  GraphDecoder(const Stop& stop, GraphRequest& request)
      : stop_(stop), mesh_(*request.mesh), request_(request) {}

  // `bytes` is the whole request. The pieces are counted first, so that too
  // many are refused before they cost memory.
  absl::Status Run(absl::string_view bytes) {
    RETURN_IF_ERROR(Reserve(bytes));
    Graph& graph = request_.query.graph;
    return ForEachPiece(bytes, [&](const WireField& field) {
      switch (field.payload.has_value() ? field.number : 0) {
        case v1::Graph::kInputsFieldNumber:
          return AddPiece("graph.inputs", *field.payload, input_, graph.inputs);
        case v1::Graph::kNodesFieldNumber:
          return AddPiece("graph.nodes", *field.payload, node_, graph.nodes);
        case v1::Graph::kOutputsFieldNumber:
          return AddPiece("graph.outputs", *field.payload, output_,
                          graph.outputs);
        case v1::Graph::kPinsFieldNumber:
          return AddPiece("graph.pins", *field.payload, pin_, graph.pins);
        case v1::Graph::kNameFieldNumber:
          return ReadName(field);
        default:
          return Within("graph", UnknownField(field.number, "Graph"));
      }
    });
  }

 private:
  static constexpr size_t kPiecesPerPoll = 1024;

  absl::Status Reserve(absl::string_view bytes) {
    std::array<int64_t, v1::Graph::kPinsFieldNumber + 1> counts = {};
    RETURN_IF_ERROR(ForEachPiece(bytes, [&](const WireField& field) {
      if (field.number < std::ssize(counts)) ++counts[field.number];
      return CountEntries(1);
    }));
    Graph& graph = request_.query.graph;
    graph.inputs.reserve(counts[v1::Graph::kInputsFieldNumber]);
    graph.nodes.reserve(counts[v1::Graph::kNodesFieldNumber]);
    graph.outputs.reserve(counts[v1::Graph::kOutputsFieldNumber]);
    graph.pins.reserve(counts[v1::Graph::kPinsFieldNumber]);
    return absl::OkStatus();
  }

  absl::Status CountEntries(int64_t more) {
    entries_ += more;
    if (entries_ <= kMaxGraphEntries.value) return absl::OkStatus();
    return PastLimit("graph", entries_, "entries or more", kMaxGraphEntries,
                     kExhausted);
  }

  absl::Status ReadName(const WireField& field) {
    if (std::ssize(*field.payload) > kMaxGraphPieceBytes.value) {
      return PastLimit("graph.name", field.payload->size(), "bytes",
                       kMaxGraphPieceBytes, kExhausted);
    }
    v1::Graph message;  // Parsing checks that the name is UTF-8.
    if (!Parse(field.bytes, message).ok()) return Unparsable("Graph", "graph");
    request_.query.graph.name = message.name();
    return absl::OkStatus();
  }

  template <typename Message, typename Piece>
  absl::Status AddPiece(absl::string_view field, absl::string_view bytes,
                        Message& message, std::vector<Piece>& pieces) {
    const size_t index = pieces.size();
    if (index % kPiecesPerPoll == 0) RETURN_IF_ERROR(stop_.Check());
    if (std::ssize(bytes) > kMaxGraphPieceBytes.value) {
      return PastLimit(Indexed(field, index), bytes.size(), "bytes",
                       kMaxGraphPieceBytes, kExhausted);
    }
    if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
      return Unparsable(Message::descriptor()->name(), Indexed(field, index));
    }
    RETURN_IF_ERROR(CountEntries(InnerEntries(message)));
    absl::Status status = CheckKnownFields(message);
    if (status.ok()) status = Read(message, pieces.emplace_back());
    if (status.ok()) return status;
    status = Within(Indexed(field, index), status);
    return absl::Status(status.code(), absl::StrCat(status.message(), " (",
                                                    Describe(message), ")"));
  }

  static int InnerEntries(const v1::Graph::Node& node) {
    return node.inputs_size() + node.outputs_size() + node.output_specs_size() +
           node.attrs().fields_size();
  }
  static int InnerEntries(const google::protobuf::Message& /*other*/) {
    return 0;
  }

  // Nobody counts thousands of nodes, so errors also give a name.
  static std::string Describe(const v1::Graph::Node& node) {
    std::string op = absl::StrCat("op ", Quote(node.op()));
    for (const std::string& name : node.outputs()) {
      if (!name.empty()) return absl::StrCat(op, ", result ", Quote(name));
    }
    return op;
  }
  static std::string Describe(const v1::Graph::Pin& pin) {
    return absl::StrCat("tensor ", Quote(pin.tensor()));
  }
  static std::string Describe(const auto& input_or_output) {
    return absl::StrCat("tensor ", Quote(input_or_output.name()));
  }

  absl::Status Read(const v1::Graph::Input& message,
                    Graph::Input& input) const {
    if (!message.has_tensor()) return Missing("tensor");
    input.name = message.name();
    input.pinned = message.tensor().has_dist_attr();
    input.parameter = message.parameter();
    input.frozen = message.frozen();
    input.needs_gradient = message.needs_gradient();
    const absl::Status status = Decode(message.tensor(), mesh_, input.tensor);
    return status.ok() ? status : Within("tensor", status);
  }

  absl::Status Read(const v1::Graph::Node& message, Graph::Node& node) {
    node.op = message.op();
    node.scope = message.scope();
    if (!v1::Graph::Node::Recompute_IsValid(message.recompute())) {
      return Invalid("recompute: got ", message.recompute(),
                     ", but it is NEVER or ALWAYS");
    }
    node.recompute = static_cast<Recompute>(message.recompute());
    node.inputs.assign(message.inputs().begin(), message.inputs().end());
    node.outputs.assign(message.outputs().begin(), message.outputs().end());
    TensorSpecs specs;
    RETURN_IF_ERROR(
        DecodeTensors("output_specs", message.output_specs(), mesh_, specs));
    node.output_specs.assign(specs.begin(), specs.end());
    const auto& given = message.attrs().fields();
    if (const auto stops = given.find("stop_gradient");
        request_.query.training && stops != given.end() &&
        IsSet(stops->second)) {
      return Invalid(
          "attrs.stop_gradient: got true, but in training only the op "
          "stop_gradient stops one");
    }
    absl::InlinedVector<Attr, 6> attrs;
    RETURN_IF_ERROR(DecodeAttrs(message.attrs(), attrs));
    node.attrs.assign(attrs.begin(), attrs.end());
    // The next node overwrites `message`.
    for (Attr& attr : node.attrs) {
      Keep(attr.name);
      if (auto* text = std::get_if<absl::string_view>(&attr.value)) Keep(*text);
    }
    return absl::OkStatus();
  }

  absl::Status Read(const v1::Graph::Output& message,
                    Graph::Output& output) const {
    output.name = message.name();
    if (!message.has_dist_attr()) return absl::OkStatus();
    return Read(message.dist_attr(), output.pin.emplace());
  }

  absl::Status Read(const v1::Graph::Pin& message, Graph::Pin& pin) const {
    pin.tensor = message.tensor();
    RETURN_IF_ERROR(Read(message.dist_attr(), pin.placement));
    for (const int mesh_dim : message.open_mesh_dims()) {
      const int index = pin.open_mesh_dims.size();
      if (!AddMeshDim(mesh_, mesh_dim, pin.open_mesh_dims)) {
        return CannotAddMeshDim(Indexed("open_mesh_dims", index), mesh_,
                                mesh_dim);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Read(const v1::TensorDistAttr& message,
                    LooseDistAttr& loose) const {
    loose.multi_dims = !message.multi_dims_mapping().empty();
    const int rank = std::max(message.dims_mapping_size(),
                              message.multi_dims_mapping_size());
    const absl::Status status =
        rank > kMaxTensorRank.value
            ? PastLimit(
                  loose.multi_dims ? "multi_dims_mapping" : "dims_mapping",
                  rank, "dims", kMaxTensorRank)
            : DecodeDistAttr(message, mesh_, rank, /*dtype=*/std::nullopt,
                             loose.dist_attr);
    return status.ok() ? status : Within("dist_attr", status);
  }

  void Keep(absl::string_view& text) {
    text = *request_.attr_texts.emplace(text).first;
  }

  const Stop& stop_;
  const ProcessMesh& mesh_;
  GraphRequest& request_;
  int64_t entries_ = 0;
  v1::Graph::Input input_;
  v1::Graph::Node node_;
  v1::Graph::Output output_;
  v1::Graph::Pin pin_;
};

absl::Status DecodeTraining(const v1::PlanGraphRequest::Training& message,
                            Training& training) {
  RETURN_IF_ERROR(CheckKnownFields(message));
  training.loss = message.loss();
  if (message.has_optimizer_bytes_per_element()) {
    training.optimizer_bytes_per_element =
        message.optimizer_bytes_per_element();
  }
  training.output_gradients.assign(message.output_gradients().begin(),
                                   message.output_gradients().end());
  for (const auto& [field, name, dtype] :
       {std::tuple("master_dtype", &message.master_dtype(),
                   &training.master_dtype),
        std::tuple("compute_dtype", &message.compute_dtype(),
                   &training.compute_dtype),
        std::tuple("reduce_dtype", &message.reduce_dtype(),
                   &training.reduce_dtype)}) {
    *dtype = ParseDType(*name);
    if (name->empty() || *dtype) continue;
    return Invalid(
        field, ": got ", Quote(*name),
        ", but it is a floating-point type, such as bfloat16 or float32");
  }
  if (message.microbatches() != 0)
    training.microbatches = message.microbatches();
  training.recompute = message.recompute();
  training.overlap = message.overlap();
  if (message.has_conventions()) {
    const v1::PlanGraphRequest::Conventions& given = message.conventions();
    const absl::Status known = CheckKnownFields(given);
    if (!known.ok()) return Within("conventions", known);
    training.conventions = {
        .zero = given.zero(),
        .flat_buffers = given.flat_buffers(),
        .regather_activations = given.regather_activations(),
        .overlap_activations = given.overlap_activations()};
  }
  if (!message.has_pipeline()) return absl::OkStatus();
  const v1::PlanGraphRequest::Pipeline& pipeline = message.pipeline();
  const absl::Status known = CheckKnownFields(pipeline);
  if (!known.ok()) return Within("pipeline", known);
  training.pipeline = {
      pipeline.mesh_dim(),
      pipeline.virtual_stages() == 0 ? 1 : pipeline.virtual_stages(),
      {pipeline.chunk_segments().begin(), pipeline.chunk_segments().end()}};
  return absl::OkStatus();
}

absl::Status DecodeAllButGraph(const Stop& stop, GraphRequest& request) {
  const v1::PlanGraphRequest& message = request.message;
  GraphQuery& query = request.query;
  ASSIGN_OR_RETURN(request.mesh, DecodeMesh(message.process_mesh()));
  ASSIGN_OR_RETURN(request.pricing,
                   DecodePricing(message.cluster(), message.process_mesh(),
                                 *request.mesh, stop));
  ASSIGN_OR_RETURN(query.policy,
                   DecodePolicy(message.policy(), Policy::kCheapest));
  if (message.has_training()) {
    const absl::Status status =
        DecodeTraining(message.training(), query.training.emplace());
    if (!status.ok()) return Within("training", status);
  }
  if (message.has_relative_gap()) query.relative_gap = message.relative_gap();
  query.dtensor_compatible = message.dtensor_compatible();
  query.fused = message.fused();
  query.autograd_compatible = message.autograd_compatible();
  if (message.context_parallel()) {
    request.rules.Allow(ObligationKind::kBalanceQueries);
  }
  if (message.expert_parallel()) {
    request.rules.Allow(ObligationKind::kRouteTokens);
  }
  return DecodeCustomRules(message.custom_rules(), request.rules);
}

}  // namespace

absl::Status Decode(absl::string_view bytes, const Stop& stop,
                    GraphRequest& request) {
  using Request = v1::PlanGraphRequest;
  bool has_graph = false;
  std::string others;
  RETURN_IF_ERROR(ForEachField<Request>(bytes, [&](const WireField& field) {
    has_graph |= IsGraph(field);
    if (!IsGraph(field)) absl::StrAppend(&others, field.bytes);
    return absl::OkStatus();
  }));
  if (std::ssize(others) > kMaxGraphPieceBytes.value) {
    return PastLimit("request", others.size(), "bytes beside the graph",
                     kMaxGraphPieceBytes, kExhausted);
  }
  RETURN_IF_ERROR(Parse(others, request.message));
  RETURN_IF_ERROR(DecodeAllButGraph(stop, request));
  if (!has_graph) return Missing("graph");
  return GraphDecoder(stop, request).Run(bytes);
}

}  // namespace shardplan::server
