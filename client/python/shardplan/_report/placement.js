// Meshes, and which block of a tensor each of their processes holds.

class Mesh {
  #tensors = new Map();

  constructor({ shape, dim_names: names = [], process_ids: ids = [] }) {
    this.shape = shape.map(Number);
    this.size = product(this.shape);
    this.named = names.length > 0;
    this.labels = this.shape.map((_, dim) => names[dim] ?? `m${dim}`);
    this.ids = ids;
  }

  /** The tensor of a TensorSpec. Equal ones are the same object. */
  tensor({ shape = [], dtype, dist_attr: attr = {} }) {
    const cuts = attr.multi_dims_mapping?.map((dim) => dim.mesh_dims ?? []) ??
      shape.map((_, dim) => (attr.dims_mapping?.[dim] >= 0 ? [attr.dims_mapping[dim]] : []));
    const partials = (attr.partial ?? []).map(({ mesh_dim: meshDim = 0, reduce = "SUM" }) =>
      ({ meshDim, reduce: reduce.toLowerCase() }));
    return cached(this.#tensors, JSON.stringify([shape, dtype, cuts, partials]), () =>
      new Tensor(this, this.#tensors.size, shape.map(BigInt), dtype, cuts, partials));
  }

  /** The id of the process at `place`, which has a coordinate per mesh dim. */
  processAt(place) {
    const index = place.reduce((outer, at, dim) => outer * this.shape[dim] + at, 0);
    return this.ids[index] ?? String(index);
  }

  /** Undefined if no process has this id. */
  placeOf(id) {
    const index = this.ids.length > 0 ? this.ids.indexOf(id) : /^\d+$/.test(id) ? Number(id) : -1;
    if (index < 0 || index >= this.size) return undefined;
    return this.shape.map((size, dim) =>
      Math.floor(index / product(this.shape.slice(dim + 1))) % size);
  }
}

class Tensor {
  constructor(mesh, id, shape, dtype, cuts, partials) {
    Object.assign(this, { mesh, id, shape, dtype, cuts, partials });
    this.blockCount = product(cuts.flat().map((meshDim) => mesh.shape[meshDim]));
  }

  /** Numbers the distinct blocks in the tensor's own row-major order. */
  blockNumber(place) {
    return this.cuts.flat().reduce((outer, dim) => outer * this.mesh.shape[dim] + place[dim], 0);
  }

  /** Per tensor dim, what the process at `place` holds. Cuts nest, in chunks that round up. */
  block(place) {
    return this.shape.map((size, dim) => {
      let [start, end] = [0n, size];
      const clip = (position) => (position < end ? position : end);
      for (const meshDim of this.cuts[dim]) {
        const ways = BigInt(this.mesh.shape[meshDim]);
        const chunk = (end - start + ways - 1n) / ways;
        start = clip(start + chunk * BigInt(place[meshDim]));
        end = clip(start + chunk);
      }
      return { start, end };
    });
  }

  /** By default those of the first process, which holds the most. */
  localBytes(place = this.mesh.shape.map(() => 0)) {
    const bits = Number(this.dtype.match(/\d+/)?.[0] ?? 8);
    return (product(this.block(place).map(({ start, end }) => Number(end - start))) * bits) / 8;
  }

  get shapeText() {
    return this.shape.join("×") || "scalar";
  }

  /** As in "[dp+tp,-]". */
  get cutsText() {
    const cut = (meshDims) => meshDims.map((dim) => this.mesh.labels[dim]).join("+") || "-";
    return `[${this.cuts.map(cut).join(",")}]`;
  }

  /** As in "sum(dp,tp)", or empty. */
  get partialsText() {
    const labels = (partials) => partials.map(({ meshDim }) => this.mesh.labels[meshDim]);
    return groupBy(this.partials, ({ reduce }) => reduce)
      .map((partials) => `${partials[0].reduce}(${labels(partials)})`).join(" ");
  }
}
