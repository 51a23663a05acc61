// WebGL renderer for one mesh or point cloud, gray or colored, with an orbit camera.

const VERTEX_SHADER_SOURCE = `#version 300 es
uniform mat3 viewRotation;
uniform vec2 viewportScale;
uniform float pointSize;
layout(location = 0) in vec3 position;
layout(location = 1) in vec3 color;
layout(location = 2) in vec2 textureCoordinates;
out vec3 viewPosition;
out vec3 baseColor;
out vec2 uv;
void main() {
  baseColor = color;
  uv = vec2(textureCoordinates.x, 1.0 - textureCoordinates.y);
  viewPosition = viewRotation * position;
  float depth = 3.0 - viewPosition.z;
  gl_Position = vec4(viewPosition.xy * viewportScale * 2.7, -0.9 * viewPosition.z * depth, depth);
  gl_PointSize = pointSize;
}`;

// Normals come from screen-space derivatives, so lighting does not depend on face winding,
// which is inconsistent in many files. A positive pointSize selects point cloud shading.
const FRAGMENT_SHADER_SOURCE = `#version 300 es
precision highp float;
uniform float pointSize;
uniform bool hasColors;
uniform bool hasTexture;
uniform sampler2D baseTexture;
in vec3 viewPosition;
in vec3 baseColor;
in vec2 uv;
out vec4 fragmentColor;
float computeDiffuse(vec3 normal, vec3 lightDirection) {
  return max(dot(normal, normalize(lightDirection)), 0.0);
}
void main() {
  vec3 normal = normalize(cross(dFdx(viewPosition), dFdy(viewPosition)));
  float intensity = 0.26 + 0.48 * computeDiffuse(normal, vec3(-0.45, 0.65, 0.7))
    + 0.18 * computeDiffuse(normal, vec3(0.6, -0.1, 0.8));
  if (pointSize > 0.0) {
    if (length(gl_PointCoord - 0.5) > 0.5) discard;
    intensity = 0.52 + 0.3 * viewPosition.z;
  }
  vec3 albedo = baseColor * (hasTexture ? texture(baseTexture, uv).rgb : vec3(1.0));
  // As in thumbnails, colors are lit more brightly, and black is lifted to keep its shading.
  vec3 litColor = mix(albedo, vec3(1.0), 0.08) * (0.25 + 0.88 * intensity);
  fragmentColor = vec4(hasColors ? litColor : intensity * vec3(0.95, 0.99, 1.03), 1.0);
}`;

const [POSITION_LOCATION, COLOR_LOCATION, UV_LOCATION] = [0, 1, 2];

/** @typedef {{azimuth: number, elevation: number, zoom: number}} OrbitCamera angles in radians */

/**
 * @typedef {object} Geometry
 * @property {Float32Array} vertices (V, 3)
 * @property {Uint32Array} faces (F, 3), ordered by texture; those without one come last
 * @property {Uint8Array} colors (V, 4), or empty
 * @property {Float32Array} uv (V, 2), or empty
 * @property {{faceCount: number, image: ImageBitmap}[]} textures
 */

/**
 * @param {ArrayBuffer} buffer in the layout of the server's `encode_viewer_geometry`
 * @returns {Promise<Geometry>}
 */
export async function decodeGeometry(buffer) {
  let offset = 0;
  /** @param {number} count the result is empty if the section is absent */
  const readBytes = (count) => {
    offset += count;
    return buffer.slice(offset - count, offset);
  };
  const [vertexCount, faceCount] = new Uint32Array(readBytes(8));
  const vertices = new Float32Array(readBytes(12 * vertexCount));
  const faces = new Uint32Array(readBytes(12 * faceCount));
  const colors = new Uint8Array(readBytes(4 * vertexCount));
  const uv = new Float32Array(readBytes(8 * vertexCount));
  const textures = [];
  while (offset < buffer.byteLength) {
    const [faceCount, byteCount] = new Uint32Array(readBytes(8));
    textures.push({ faceCount, image: await createImageBitmap(new Blob([readBytes(byteCount)])) });
  }
  return { vertices, faces, colors, uv, textures };
}

export class ShapeRenderer {
  /** @type {WebGLBuffer[]} by attribute location */
  #attributeBuffers;
  /** @type {{faceCount: number, texture: WebGLTexture}[]} */
  #textureGroups = [];
  #hasColors = false;
  #gl;
  #program;
  #vertexCount = 0;
  #faceCount = 0;

  /** @param {WebGL2RenderingContext} gl */
  constructor(gl) {
    this.#gl = gl;
    this.#program = gl.createProgram();
    for (const [shaderType, source] of /** @type {[number, string][]} */ ([
      [gl.VERTEX_SHADER, VERTEX_SHADER_SOURCE],
      [gl.FRAGMENT_SHADER, FRAGMENT_SHADER_SOURCE],
    ])) {
      const shader = /** @type {WebGLShader} */ (gl.createShader(shaderType));
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(this.#program, shader);
    }
    gl.linkProgram(this.#program);
    gl.useProgram(this.#program);
    gl.enable(gl.DEPTH_TEST);
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    this.#attributeBuffers = Array.from({ length: 3 }, () => gl.createBuffer());
  }

  /** @param {Geometry} geometry */
  loadGeometry({ vertices, faces, colors, uv, textures }) {
    const gl = this.#gl;
    [this.#vertexCount, this.#faceCount] = [vertices.length / 3, faces.length / 3];
    this.#hasColors = colors.length > 0;
    this.#loadAttribute(POSITION_LOCATION, vertices, 3, gl.FLOAT);
    this.#loadAttribute(COLOR_LOCATION, colors, 4, gl.UNSIGNED_BYTE);
    this.#loadAttribute(UV_LOCATION, uv, 2, gl.FLOAT);
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, faces, gl.STATIC_DRAW);
    for (const { texture } of this.#textureGroups) gl.deleteTexture(texture);
    this.#textureGroups = textures.map(({ faceCount, image }) => {
      const texture = gl.createTexture();
      gl.bindTexture(gl.TEXTURE_2D, texture);
      gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, image);
      gl.generateMipmap(gl.TEXTURE_2D);
      // Interpolation would blend the swatches of a palette texture, as would its coarse mipmaps.
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAX_LEVEL, 2);
      image.close();
      return { faceCount, texture };
    });
  }

  /**
   * @param {number} location
   * @param {Float32Array | Uint8Array} values empty to disable the attribute
   * @param {number} componentCount
   * @param {number} componentType
   */
  #loadAttribute(location, values, componentCount, componentType) {
    const gl = this.#gl;
    gl.bindBuffer(gl.ARRAY_BUFFER, this.#attributeBuffers[location]);
    gl.bufferData(gl.ARRAY_BUFFER, values, gl.STATIC_DRAW);
    gl.vertexAttribPointer(location, componentCount, componentType, true, 0, 0);
    if (values.length) gl.enableVertexAttribArray(location);
    else gl.disableVertexAttribArray(location);
  }

  /** @param {OrbitCamera} camera */
  render({ azimuth, elevation, zoom }) {
    const gl = this.#gl;
    const [width, height] = [gl.drawingBufferWidth, gl.drawingBufferHeight];
    const shapeSizePx = Math.min(width, height) * zoom;
    const [sinAzimuth, cosAzimuth] = [Math.sin(azimuth), Math.cos(azimuth)];
    const [sinElevation, cosElevation] = [Math.sin(elevation), Math.cos(elevation)];
    const right = [cosAzimuth, sinAzimuth, 0];
    const up = [-sinAzimuth * sinElevation, cosAzimuth * sinElevation, cosElevation];
    const back = [sinAzimuth * cosElevation, -cosAzimuth * cosElevation, sinElevation];
    /** @param {string} name */
    const getUniform = (name) => gl.getUniformLocation(this.#program, name);
    gl.uniformMatrix3fv(getUniform("viewRotation"), true, [...right, ...up, ...back]);
    gl.uniform2f(getUniform("viewportScale"), shapeSizePx / width, shapeSizePx / height);
    const pointSpacing = (0.7 * shapeSizePx) / Math.sqrt(this.#vertexCount);
    const pointSize = Math.min(Math.max(pointSpacing, 1.5), shapeSizePx / 50);
    gl.uniform1f(getUniform("pointSize"), this.#faceCount ? 0 : pointSize);
    gl.viewport(0, 0, width, height);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.uniform1i(getUniform("hasColors"), Number(this.#hasColors));
    let firstFace = 0;
    /** @param {number} faceCount @param {WebGLTexture | null} texture */
    const drawFaces = (faceCount, texture) => {
      gl.bindTexture(gl.TEXTURE_2D, texture);
      gl.uniform1i(getUniform("hasTexture"), Number(texture !== null));
      gl.drawElements(gl.TRIANGLES, 3 * faceCount, gl.UNSIGNED_INT, 12 * firstFace);
      firstFace += faceCount;
    };
    for (const { faceCount, texture } of this.#textureGroups) drawFaces(faceCount, texture);
    drawFaces(this.#faceCount - firstFace, null);
    if (!this.#faceCount) gl.drawArrays(gl.POINTS, 0, this.#vertexCount);
  }

  /** Release the WebGL context, since browsers limit the number of contexts per page. */
  dispose() {
    this.#gl.getExtension("WEBGL_lose_context")?.loseContext();
  }
}
