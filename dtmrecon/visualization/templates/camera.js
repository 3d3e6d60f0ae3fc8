// Camera controls for the 3D view. Plotly's controls capture all wheel and touch events and have no
// pinch zoom, so a transparent overlay handles input and leaves scroll gestures to the page.

// Plotly's vertical field of view is 45 degrees.
const TAN_HALF_FOV = Math.tan(Math.PI / 8);
// The ratio of the visible extent to the extent of the mesh.
const FRAMING_MARGIN = 1.1;
// Limits on the eye's distance from the center, in bounding radii of the mesh. Plotly's near plane
// clips anything closer.
const MIN_EYE_DISTANCE = 0.03;
const MAX_EYE_DISTANCE = 60;
// The zoom factor for one button click or one wheel notch.
const ZOOM_STEP = 1.3;
// A touchpad pinch arrives as many small wheel events, and this many pixels equal one step.
const WHEEL_PIXELS_PER_STEP = 25;

const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
// The linear combination s a + t b.
const combineVectors = (s, a, t, b) => a.map((value, axis) => s * value + t * b[axis]);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const toPlotlyVector = ([x, y, z]) => ({ x, y, z });

// Rotate two orthogonal vectors in their common plane by `angle` radians.
function rotateBasis(a, b, angle) {
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  return [combineVectors(cos, a, sin, b), combineVectors(-sin, a, cos, b)];
}

// Plot `figure` and attach the controls. `framing` has the initial camera axes `right`, `up` and
// `back`, and the `hull` points of the mesh.
function attachCameraControls(figure, framing) {
  const overlay = document.getElementById("input-overlay");
  const checkboxes = [...document.querySelectorAll("[data-trace]")];
  const pointers = new Map();
  let right, up, back, center, zoom, isRedrawPending = false;

  // Compute the eye distance at which the initial view frames the mesh, at the current aspect ratio.
  function computeFitDistance() {
    const aspect = overlay.clientWidth / overlay.clientHeight || 1;
    const distances = framing.hull.map((point) => {
      const offset = Math.max(Math.abs(dot(point, framing.right)) / aspect, Math.abs(dot(point, framing.up)));
      return dot(point, framing.back) + (FRAMING_MARGIN * offset) / TAN_HALF_FOV;
    });
    return Math.max(...distances);
  }

  function getCamera() {
    const eye = combineVectors(1, center, computeFitDistance() / zoom, back);
    return { center: toPlotlyVector(center), eye: toPlotlyVector(eye), up: toPlotlyVector(up) };
  }

  function scheduleRedraw() {
    if (isRedrawPending) return;
    isRedrawPending = true;
    requestAnimationFrame(() => {
      isRedrawPending = false;
      if (checkboxes.some((checkbox) => checkbox.checked)) Plotly.relayout("view", { "scene.camera": getCamera() });
    });
  }

  function resetCamera() {
    ({ right, up, back } = framing);
    [center, zoom] = [[0, 0, 0], 1];
  }

  function zoomCamera(factor) {
    zoom = clamp(zoom * factor, computeFitDistance() / MAX_EYE_DISTANCE, computeFitDistance() / MIN_EYE_DISTANCE);
  }

  // dx and dy are in pixels. A drag across the view's height rotates by 180 degrees.
  function rotateCamera(dx, dy) {
    [right, back] = rotateBasis(right, back, (Math.PI * dx) / overlay.clientHeight);
    [back, up] = rotateBasis(back, up, (Math.PI * dy) / overlay.clientHeight);
  }

  function panCamera(dx, dy) {
    const pixelSize = (2 * TAN_HALF_FOV * computeFitDistance()) / zoom / overlay.clientHeight;
    center = combineVectors(1, center, pixelSize, combineVectors(-dx, right, dy, up));
  }

  function handleDrag(event) {
    const previous = pointers.get(event.pointerId);
    if (!previous) return;
    const other = [...pointers.values()].find((pointer) => pointer !== previous);
    const [dx, dy] = [event.clientX - previous.clientX, event.clientY - previous.clientY];
    pointers.set(event.pointerId, event);
    if (other) {
      const getPinchDistance = (pointer) => Math.hypot(pointer.clientX - other.clientX, pointer.clientY - other.clientY) || 1;
      panCamera(dx / 2, dy / 2);
      zoomCamera(getPinchDistance(event) / getPinchDistance(previous));
    } else if (event.shiftKey || event.buttons > 1) {
      panCamera(dx, dy);
    } else if (previous.canScroll && Math.abs(dy) >= Math.abs(dx)) {
      pointers.set(event.pointerId, previous); // the browser will turn this touch into a scroll
    } else {
      rotateCamera(dx, dy);
    }
    scheduleRedraw();
  }

  overlay.onpointerdown = (event) => {
    const { clientX, clientY, pointerId } = event;
    overlay.setPointerCapture(pointerId);
    pointers.set(pointerId, { clientX, clientY, canScroll: event.pointerType === "touch" });
  };
  overlay.onpointermove = handleDrag;
  overlay.onpointerup = overlay.onpointercancel = (event) => pointers.delete(event.pointerId);
  overlay.oncontextmenu = (event) => event.preventDefault();
  // A vertical two-finger drag would otherwise scroll the page.
  overlay.addEventListener("touchmove", (event) => {
    if (event.targetTouches.length > 1 && event.cancelable) event.preventDefault();
  }, { passive: false });
  overlay.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const steps = event.deltaMode === event.DOM_DELTA_PIXEL ? event.deltaY / WHEEL_PIXELS_PER_STEP : event.deltaY;
    zoomCamera(ZOOM_STEP ** -clamp(steps, -1, 1));
    scheduleRedraw();
  }, { passive: false });

  const buttonActions = {
    zoomIn: () => zoomCamera(ZOOM_STEP),
    zoomOut: () => zoomCamera(1 / ZOOM_STEP),
    reset: resetCamera,
    save: () => Plotly.downloadImage("view", { format: "png", filename: "mesh" }),
  };
  for (const [id, action] of Object.entries(buttonActions)) {
    document.getElementById(id).onclick = () => {
      action();
      scheduleRedraw();
    };
  }
  for (const checkbox of checkboxes) {
    checkbox.onchange = () => Plotly.update("view", { visible: checkbox.checked }, { "scene.camera": getCamera() }, +checkbox.dataset.trace);
  }

  resetCamera();
  figure.layout.scene.camera = getCamera();
  Plotly.newPlot("view", figure).then(() => new ResizeObserver(scheduleRedraw).observe(overlay));
}
