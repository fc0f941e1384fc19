"use strict";

setUpRunTable();
for (const element of document.querySelectorAll("[data-figure]")) {
  const chart = report.figures[element.dataset.figure];
  const drawChart = chart.kind === "stability" ? drawStabilityMap : drawLineChart;
  whenNearScreen(element, () => drawChart(element, chart));
}
setTimeout(setUpSideBySide); // after the text is on the screen
