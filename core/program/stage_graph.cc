#include "core/program/stage_graph.h"

#include <map>
#include <set>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"

namespace shardplan {
StageCutter::StageCutter(const Graph& graph, const StepOptions& options,
                         const Program& program)
    : graph_(graph),
      options_(options),
      program_(program),
      uses_(program.tensors.size()),
      gradient_dtypes_(program.tensors.size()),
      homes_(program.tensors.size()) {
  for (int index = 0; index < program.forward_nodes; ++index) {
    const Node& node = program.nodes[index];
    if (node.segment == std::ssize(first_nodes_)) first_nodes_.push_back(index);
    std::vector<bool> returns(program.OpOf(index).signature.inputs.size());
    if (node.gradient != kNone) {
      const Ties& ties = program.OpOf(node.gradient).output_ties;
      for (size_t i = 0; i < ties.size(); ++i) {
        const int share = program.nodes[node.gradient].outputs[i];
        if (share == kNone) continue;
        returns[ties[i].slot] = true;
        gradient_dtypes_[node.inputs[ties[i].slot]] =
            program.TypeOf(share).dtype;
      }
    }
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const int input = node.inputs[slot];
      if (input == kNone) continue;
      if (input < program.input_count && uses_[input].empty()) {
        homes_[input] = node.segment;
      }
      uses_[input].push_back({node.segment, returns[slot]});
    }
    for (const int output : node.outputs) {
      if (output != kNone) homes_[output] = node.segment;
    }
  }
  first_nodes_.push_back(program.forward_nodes);
}

class StageCutter::Draft {
 public:
  Draft(const StageCutter& cutter, const Split& split, int stages)
      : cutter_(cutter),
        whole_(cutter.graph_),
        program_(cutter.program_),
        split_(split),
        stages_(stages) {}

  StageGraph Run(int stage) && {
    stage_.options = cutter_.options_;
    training().loss.clear();
    training().output_gradients.clear();
    for (chunk_ = stage; chunk_ < std::ssize(split_); chunk_ += stages_) {
      AddChunk();
    }
    return std::move(stage_);
  }

 private:
  // A tensor of the current chunk.
  struct Local {
    std::string name;
    int number;
  };

  // The cutter is only for training.
  Training& training() { return stage_.options.training.value(); }

  bool IsOwn(int chunk) const { return (chunk - chunk_) % stages_ == 0; }
  bool IsHome(int tensor) const {
    return ChunkOf(split_, cutter_.homes_[tensor]) == chunk_;
  }
  // Each chunk that reads an input has its own, unless its gradients must meet
  // in every microbatch.
  bool Travels(int tensor) const {
    return tensor >= program_.input_count ||
           whole_.inputs[tensor].needs_gradient;
  }
  // The chunks that read it, and whether each has a gradient for it.
  std::map<int, bool> ReadersOf(int tensor) const {
    std::map<int, bool> readers;
    for (const auto [segment, returns_gradient] : cutter_.uses_[tensor]) {
      readers[ChunkOf(split_, segment)] |= returns_gradient;
    }
    return readers;
  }

  template <typename... Traits>
  void Note(const Traits&... traits) {
    (absl::StrAppend(&stage_.likeness, traits, ","), ...);
    stage_.likeness += ";";
  }
  void NotePlacement(const DistAttr& dist_attr) {
    Note(PlacementText().Format(dist_attr));
  }

  const Local& Define(int tensor, std::string name) {
    names_.insert(name);
    const auto number = static_cast<int>(locals_.size());
    const Local& local = locals_[tensor] = {std::move(name), number};
    const Pin* const pin = program_.PinOf(tensor);
    if (pin != nullptr && (IsHome(tensor) || !Travels(tensor))) {
      stage_.graph.pins.push_back(
          {local.name, {pin->dist_attr}, pin->open_mesh_dims});
      Note("pin", number, pin->open_mesh_dims.bits());
      NotePlacement(pin->dist_attr);
    }
    return local;
  }

  int TiedStages(int tensor, const std::map<int, bool>& readers) const {
    if (readers.size() < 2 ||
        program_.tensors[tensor].kind != TensorKind::kWeight) {
      return 0;
    }
    std::set<int> stages;
    bool trained = false;
    for (const auto& [chunk, returns_gradient] : readers) {
      stages.insert(chunk % stages_);
      trained |= returns_gradient;
    }
    return trained ? static_cast<int>(stages.size()) : 0;
  }

  // Makes it an input, if the chunk does not have it yet.
  const Local& Obtain(int tensor) {
    if (const auto known = locals_.find(tensor); known != locals_.end()) {
      return known->second;
    }
    const std::map<int, bool> readers = ReadersOf(tensor);
    Graph::Input input = {program_.tensors[tensor].name,
                          program_.TypeOf(tensor)};
    if (Travels(tensor) && !IsHome(tensor)) {
      input.needs_gradient = readers.at(chunk_);
      if (input.needs_gradient &&
          cutter_.gradient_dtypes_[tensor] != input.tensor.dtype) {
        input.gradient_dtype = cutter_.gradient_dtypes_[tensor];
        Note(DTypeName(*input.gradient_dtype));
      }
      input.received_by = chunk_ / stages_;
      input.stays = IsOwn(ChunkOf(split_, cutter_.homes_[tensor]));
    } else {
      input = whole_.inputs[tensor];
      input.tied_stages = TiedStages(tensor, readers);
    }
    while (names_.contains(input.name) ||
           (program_.Find(input.name) != tensor &&
            program_.Find(input.name) != kNone)) {
      absl::StrAppend(&input.name, "@", chunk_);
    }
    Note("input", program_.tensors[tensor].type, DTypeName(input.tensor.dtype),
         int{input.parameter}, int{input.frozen}, int{input.needs_gradient},
         input.received_by, int{input.stays}, input.tied_stages);
    stage_.inputs.push_back({tensor, chunk_});
    stage_.graph.inputs.push_back(input);
    return Define(tensor, input.name);
  }

  void AddNode(int index, int first_segment) {
    const Node& node = program_.nodes[index];
    Graph::Node stated = whole_.nodes[index];
    stated.segment = node.segment;
    stated.chunk = chunk_ / stages_;
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      if (node.inputs[slot] == kNone) continue;
      const Local& input = Obtain(node.inputs[slot]);
      stated.inputs[slot] = input.name;
      Note(input.number);
    }
    Note("node", node.op, node.segment - first_segment,
         static_cast<int>(node.recompute));
    for (size_t slot = 0; slot < stated.outputs.size(); ++slot) {
      if (node.outputs[slot] == kNone || stated.outputs[slot].empty()) continue;
      Note(slot, Define(node.outputs[slot], stated.outputs[slot]).number);
    }
    stage_.graph.nodes.push_back(std::move(stated));
  }

  void AddOutput(int tensor, int to_chunk, Graph::Output output) {
    const Local& local = Obtain(tensor);
    output.name = local.name;
    Note("output", local.number, int{output.sent}, int{output.stays},
         int{output.returns_gradient});
    if (output.pin) NotePlacement(output.pin->dist_attr);
    stage_.outputs.push_back({tensor, to_chunk});
    stage_.graph.outputs.push_back(std::move(output));
  }

  void AddSeeds() {
    const Training& asked = cutter_.options_.training.value();
    if (!asked.loss.empty() && IsHome(program_.Find(asked.loss))) {
      training().loss = asked.loss;
      Note("loss", Obtain(program_.Find(asked.loss)).number);
    }
    for (const std::string& name : asked.output_gradients) {
      if (!IsHome(program_.Find(name))) continue;
      training().output_gradients.push_back(name);
      Note("seed", Obtain(program_.Find(name)).number);
    }
  }

  void AddChunk() {
    locals_.clear();
    const int first = chunk_ == 0 ? 0 : split_[chunk_ - 1];
    for (int node = cutter_.first_nodes_[first];
         node < cutter_.first_nodes_[split_[chunk_]]; ++node) {
      AddNode(node, first);
    }
    for (int input = 0; chunk_ == 0 && input < program_.input_count; ++input) {
      if (cutter_.uses_[input].empty()) Obtain(input);
    }
    for (size_t i = 0; i < whole_.outputs.size(); ++i) {
      const int tensor = program_.outputs[i].tensor;
      if (IsHome(tensor)) AddOutput(tensor, kNone, whole_.outputs[i]);
    }
    for (const auto& [tensor, local] : locals_) {
      if (!Travels(tensor) || !IsHome(tensor)) continue;
      for (const auto& [chunk, returns_gradient] : ReadersOf(tensor)) {
        if (chunk == chunk_) continue;
        AddOutput(tensor, chunk,
                  {.sent = true,
                   .returns_gradient = returns_gradient,
                   .stays = IsOwn(chunk)});
      }
    }
    AddSeeds();
  }

  const StageCutter& cutter_;
  const Graph& whole_;
  const Program& program_;
  const Split& split_;
  const int stages_;
  int chunk_ = 0;
  std::map<int, Local> locals_;  // By tensor.
  absl::flat_hash_set<std::string> names_;
  StageGraph stage_;
};

StageGraph StageCutter::Cut(const Split& split, int stages, int stage) const {
  return Draft(*this, split, stages).Run(stage);
}

}  // namespace shardplan
