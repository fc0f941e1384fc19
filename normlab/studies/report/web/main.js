"use strict";

setUpRunTable();
setUpSideBySide();
for (const element of document.querySelectorAll("[data-figure]")) {
  const chart = report.figures[element.dataset.figure];
  const drawChart = chart.kind === "stability" ? drawStabilityMap : drawLineChart;
  whenNearScreen(element, () => drawChart(element, chart));
}
