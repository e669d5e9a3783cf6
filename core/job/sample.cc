#include "core/job/sample.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "core/base/status_macros.h"
#include "core/job/layout_request.h"
#include "core/plan/assemble.h"
#include "core/plan/follow.h"

namespace shardplan {
namespace {

// Sorts a small plan's charges and buffers by segment and by part.
class Sorter {
 public:
  Sorter(const Assembly& assembly, Sample& sample)
      : assembly_(assembly),
        program_(assembly.program),
        timeline_(assembly.timeline),
        sample_(sample),
        routed_(program_.forward_nodes),
        changes_(timeline_.moments() + 1) {
    sample_.segments.resize(program_.SegmentCount());
    sample_.parts.fill(Part(program_.SegmentCount()));
    FindRoutedNodes();
  }

  void AddCharge(const Charge& charge) {
    const int phase = timeline_.PhaseAt(charge.moment);
    PhaseSample& sample = SampleOf(phase);
    (charge.beside == kNone  ? sample.lanes
     : charge.beside < phase ? sample.early
                             : sample.late) += charge.lanes;
    // How many steps a reshard takes depends on how the mesh is divided.
    Lanes lanes = charge.lanes;
    if (charge.tensor != kNone) lanes.launches = 0;
    sample_.parts[PartOf(charge.node, charge.tensor)][SegmentOf(phase)]
        .lanes[timeline_.phases()[phase].backward] += lanes;
  }

  void AddBuffer(const Buffer& buffer) {
    if (buffer.persistent) return Keep(buffer);
    const PartName part =
        PartOf(timeline_.NodeAt(buffer.held.first), buffer.tensor);
    const Moments alone =
        IsActivation(buffer.tensor) ? buffer.held : HeldAlone(buffer);
    const int first =
        timeline_.PhaseAt(std::min(buffer.held.first, alone.first));
    const int last = timeline_.PhaseAt(std::max(buffer.held.last, alone.last));
    const bool saved = timeline_.Saves(buffer.held);
    const bool left = !saved && part >= kWeights && IsFinal(buffer);
    // What one segment hands to the next is saved by the one that reads it.
    const int owner = SegmentOf(saved ? last : first);
    if (saved) {
      sample_.segments[owner].saved_bytes += buffer.bytes;
      sample_.parts[part][owner].saved_bytes += buffer.bytes;
    }
    if (left) sample_.segments[owner].left_bytes += buffer.bytes;
    for (int phase = first; phase <= last; ++phase) {
      const int segment = SegmentOf(phase);
      if (saved ? segment > owner : left && segment < owner) continue;
      const Moments moments = timeline_.phases()[phase].moments;
      if (moments.last < alone.first) {
        SampleOf(phase + 1).early_bytes += buffer.bytes;
      } else if (moments.first > alone.last) {
        SampleOf(phase - 1).late_bytes += buffer.bytes;
      } else {
        Hold(part, alone, moments, buffer.bytes);
        if (IsActivation(buffer.tensor)) continue;
        const int with =
            program_.tensors[buffer.tensor].kind == TensorKind::kWeight
                ? kWithBefore
                : kWithAfter;
        Hold(with, buffer.held, moments, buffer.bytes);
        Hold(with, alone, moments, -buffer.bytes);
      }
    }
  }

  // Comes after all the buffers.
  void FindPeaks() {
    Bytes held = {};
    for (int moment = 0; moment < timeline_.moments(); ++moment) {
      const int phase = timeline_.PhaseAt(moment);
      for (size_t i = 0; i < held.size(); ++i) held[i] += changes_[moment][i];
      double alone = 0;
      for (int part = 0; part < kPartCount; ++part) {
        double& peak = sample_.parts[part][SegmentOf(phase)].peak_bytes;
        peak = std::max(peak, held[part]);
        alone += held[part];
      }
      for (const int before : {0, 1}) {
        for (const int after : {0, 1}) {
          double& peak = SampleOf(phase).bytes[before][after];
          peak = std::max(peak, alone + before * held[kWithBefore] +
                                    after * held[kWithAfter]);
        }
      }
    }
  }

  // Of what the embedding hands to the first layer.
  double BoundaryBytes() const {
    for (const Read& read : timeline_.reads()) {
      const Tensor& tensor = program_.tensors[read.tensor];
      if (tensor.producer == kNone || HomeOf(read.tensor) != 0 ||
          timeline_.PhaseAt(read.moment) == 0) {
        continue;
      }
      return assembly_.placements.bytes(
          tensor.type)[assembly_.labeling.produced[read.tensor]];
    }
    return 0;
  }

 private:
  // By part, and then what changes because a reshard runs beside the phase
  // before, or the one after.
  enum : uint8_t { kWithBefore = kPartCount, kWithAfter };
  using Bytes = std::array<double, kWithAfter + 1>;

  void Hold(int index, Moments held, Moments within, double bytes) {
    const int first = std::max(held.first, within.first);
    const int last = std::min(held.last, within.last);
    if (first > last) return;
    changes_[first][index] += bytes;
    changes_[last + 1][index] -= bytes;
  }

  // When it would be held if no reshard ran beside another phase.
  Moments HeldAlone(const Buffer& buffer) const {
    Moments alone = buffer.held;
    for (const int index : timeline_.ReadsOf(buffer.tensor)) {
      const Read& read = timeline_.reads()[index];
      if (assembly_.ledger.accesses[index] != Access::kResharded) continue;
      if (buffer.kind != Buffer::Kind::kTensor &&
          read.flight.first == buffer.held.first) {
        alone.first = read.moment;
      }
      if (read.flight.last == buffer.held.last && !IsFinal(buffer)) {
        alone.last = read.moment;
      }
    }
    return alone;
  }

  // A layer's experts lie between the first and the last op that picks rows.
  void FindRoutedNodes() {
    int previous = kNone;
    for (int node = 0; node < program_.forward_nodes; ++node) {
      if (program_.OpOf(node).rule->op != "index") continue;
      if (previous != kNone &&
          program_.nodes[previous].segment == program_.nodes[node].segment) {
        std::fill(routed_.begin() + previous, routed_.begin() + node + 1, true);
      }
      previous = node;
    }
  }

  int SegmentOf(int phase) const {
    return program_
        .nodes[timeline_.NodeAt(timeline_.phases()[phase].moments.last)]
        .segment;
  }
  PhaseSample& SampleOf(int phase) {
    return sample_.segments[SegmentOf(phase)]
        .phases[timeline_.phases()[phase].backward];
  }
  // The segment that produces it, or that first reads it.
  int HomeOf(int tensor) const {
    const int producer = program_.tensors[tensor].producer;
    if (producer != kNone) return program_.nodes[producer].segment;
    const Ids& reads = timeline_.ReadsOf(tensor);
    return SegmentOf(timeline_.PhaseAt(timeline_.reads()[reads[0]].moment));
  }

  bool IsActivation(int tensor) const {
    return tensor == kNone ||
           program_.tensors[tensor].kind == TensorKind::kActivation;
  }

  // Whether it holds a gradient as the optimizer takes it.
  bool IsFinal(const Buffer& buffer) const {
    const int read = timeline_.ReadsOf(buffer.tensor).back();
    const bool moves = assembly_.ledger.accesses[read] != Access::kInPlace;
    return timeline_.reads()[read].node == kNone &&
           buffer.kind == (moves ? Buffer::Kind::kCopy : Buffer::Kind::kTensor);
  }

  // Either may be kNone.
  PartName PartOf(int node, int tensor) const {
    if (tensor == kNone && node != kNone &&
        absl::c_none_of(program_.nodes[node].inputs,
                        [&](int input) { return IsActivation(input); }) &&
        !program_.nodes[node].inputs.empty()) {
      tensor = program_.nodes[node].inputs[0];
    }
    if (!IsActivation(tensor)) {
      constexpr size_t kExpertsRank = 3;
      return program_.TypeOf(tensor).shape.size() == kExpertsRank
                 ? kExpertWeights
                 : kWeights;
    }
    if (node >= program_.forward_nodes) node = program_.nodes[node].backward_of;
    return node != kNone && routed_[node] ? kExpertActivations : kActivations;
  }

  void Keep(const Buffer& buffer) {
    if (!IsActivation(buffer.tensor)) {
      const int home = HomeOf(buffer.tensor);
      SegmentPart& part = sample_.parts[PartOf(kNone, buffer.tensor)][home];
      sample_.segments[home].kept_bytes += buffer.bytes;
      part.kept_bytes += buffer.bytes;
      if (buffer.kind == Buffer::Kind::kTensor &&
          buffer.tensor < program_.input_count) {
        const auto elements = static_cast<double>(
            ElementCount(program_.TypeOf(buffer.tensor).shape));
        part.parameters += elements;
        part.largest_parameter = std::max(part.largest_parameter, elements);
      }
      return;
    }
    int previous = kNone;
    for (const int index : timeline_.ReadsOf(buffer.tensor)) {
      const int moment = timeline_.reads()[index].moment;
      const int segment = SegmentOf(timeline_.PhaseAt(moment));
      if (moment >= timeline_.backward_begin() || segment == previous) continue;
      previous = segment;
      SegmentSample& sample = sample_.segments[segment];
      const bool is_layer =
          segment > 0 && segment < program_.SegmentCount() - 1;
      (is_layer ? sample.table_bytes : sample.kept_bytes) += buffer.bytes;
    }
  }

  const Assembly& assembly_;
  const Program& program_;
  const Timeline& timeline_;
  Sample& sample_;
  std::vector<bool> routed_;    // By forward node.
  std::vector<Bytes> changes_;  // By moment, of what counts in its own phase.
};

// The request for one stage that has all the segments.
LayoutRequest CutDownRequest(Job job, const SegmentKinds& kinds, Layout layout,
                             int microbatches) {
  job.model.layers = kinds.layers;
  job.global_batch = int64_t{layout.data} * layout.micro_batch * microbatches;
  // Each end of a pipeline has its own copy of a tied table.
  const bool copied = job.model.tied_head && layout.pipeline > 1;
  if (copied) job.model.tied_head = false;
  layout.stage_layers = {0};
  LayoutRequest request = RequestFor(job, layout);
  for (Graph::Input& input : request.query.graph.inputs) {
    if (copied && absl::EndsWith(input.name, ".table")) input.tied_stages = 2;
  }
  return request;
}

}  // namespace

SegmentKinds::SegmentKinds(const Job& job) : of_segment{0}, counts{1} {
  for (const Transformer::Layer& layer : job.model.layers) {
    const auto index = absl::c_find(layers, layer) - layers.begin();
    if (index == std::ssize(layers)) {
      layers.push_back(layer);
      counts.push_back(0);
    }
    of_segment.push_back(static_cast<int>(index) + 1);
    ++counts[index + 1];
  }
  of_segment.push_back(static_cast<int>(counts.size()));
  counts.push_back(1);
}

absl::StatusOr<Sample> SampleLayout(const Job& job, const SegmentKinds& kinds,
                                    Layout layout, bool several_microbatches,
                                    const RuleRegistry& rules,
                                    const Stop& stop) {
  const Schedule schedule = {several_microbatches ? 2 : 1};
  const bool has_pipeline = layout.pipeline > 1;
  LayoutRequest request =
      CutDownRequest(job, kinds, std::move(layout), schedule.microbatches);
  const GraphQuery& query = request.query;
  ASSIGN_OR_RETURN(const ProcessMesh whole,
                   ProcessMesh::Create(request.mesh_shape));
  ASSIGN_OR_RETURN(Cluster cluster, Cluster::Create(whole, request.cluster));
  const ProcessGroup stages =
      has_pipeline ? cluster.GroupOf(whole, MeshDimSet{0}) : ProcessGroup();
  if (has_pipeline) request.mesh_shape[0] = 1;
  ASSIGN_OR_RETURN(const ProcessMesh mesh,
                   ProcessMesh::Create(request.mesh_shape));
  const Pricing pricing = {std::move(cluster), PlacementText(), stop};
  RuleBook book(rules);
  if (request.context_parallel) book.Allow(ObligationKind::kBalanceQueries);
  ASSIGN_OR_RETURN(Program program,
                   MakeStep(query.graph, {query.training, query.fused},
                            schedule, book, pricing.text, stop));
  const Timeline timeline(program);
  WorkMeter meter("layout", kMaxGraphWork, stop);
  const PlanContext context = {mesh,  pricing, program, timeline, false,
                               meter, stop,    0,       stages};
  ASSIGN_OR_RETURN(const Decisions decisions,
                   FollowPins(context, CopyReuse::kAlways));

  Sample sample = {.flat_buffers = program.HasFlatBuffers(),
                   .moves_across_chunks = MovesAcrossChunks(program)};
  double boundary_bytes = 0;
  RETURN_IF_ERROR(
      Itemize(context, query.graph, decisions,
              [&](const Assembly& assembly, absl::Span<const Charge> charges) {
                Sorter sorter(assembly, sample);
                for (const Charge& charge : charges) sorter.AddCharge(charge);
                for (const Buffer& buffer : assembly.ledger.buffers) {
                  sorter.AddBuffer(buffer);
                }
                sorter.FindPeaks();
                boundary_bytes = sorter.BoundaryBytes();
              }));
  const Output sent = {.sent = true};
  for (const int chunks : {1, 2}) {
    program.schedule.chunks = chunks;
    sample.sends[chunks - 1] =
        Ending::Of(context, sent, boundary_bytes).ToLanes(sent);
  }
  return sample;
}

}  // namespace shardplan
